from collections.abc import Mapping

import torch
from torch import Tensor

from instep import Callback, Histogram, Task


class WeightHistograms(Callback):
    """Logs a histogram and the norm of each weight that is trained, and the norm of them all."""

    def on_step(self, task: Task, step: int) -> Mapping[str, Tensor | Histogram]:
        norms, histograms = {}, {}
        for name, weight in task.named_parameters():
            if weight.requires_grad:
                name = name.removeprefix("model.")
                norms[f"norm/{name}"] = weight.float().norm()
                histograms[name] = Histogram(weight)
        return {"norm": torch.stack(list(norms.values())).norm(), **norms, **histograms}
