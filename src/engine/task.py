"""What the engine asks of a task: a loss, metrics, and which parameters to train."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.errors import RunFailed
from ..utils.logging.media import Media
from ..utils.metrics import Mean, Rows
from .data import Batch
from .schedules import Schedule

Loss = Mean | Mapping[str, Mean]  # a mapping holds "loss"; its other entries are only logged
Outputs = Mapping[str, Mean | Rows]
"""What `Task.evaluate` returns for one batch, by name."""
OptimizerFactory = Callable[..., torch.optim.Optimizer]


@dataclass(frozen=True)
class Phase:
    """One optimizer's part of a step. Whatever is left out comes from the task or the config."""

    parameters: Iterable[Any]  # parameters, or an optimizer's groups, which may set "lr_scale"
    optimizer: OptimizerFactory | None = None
    schedule: Schedule | None = None
    loss: Callable[[Batch], Loss] | None = None
    name: str = ""  # in metrics: train/NAME/loss


class Task(nn.Module):
    """A model with its loss and its metrics. Write it as for one process: it never sees ranks."""

    steps_done: Tensor  # on the device, so that a CUDA graph sees it change

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.register_buffer("steps_done", torch.tensor(0), persistent=False)

    def loss(self, batch: Batch) -> Loss:
        """The training loss of one batch: a `Mean`, or a dict of them that holds "loss"."""
        raise NotImplementedError(f"{type(self).__name__} needs a loss(batch) method.")

    def evaluate(self, batch: Batch) -> Outputs:
        """Measures one batch, in eval mode and without gradients."""
        loss = self.loss(batch)
        return {"loss": loss} if isinstance(loss, Mean) else loss

    def score(self, rows: Mapping[str, Tensor]) -> Mapping[str, float | Tensor | Media]:
        """Runs once for each evaluation, with the `Rows` of the whole set, on the CPU."""
        return {}

    def predictions(self, rows: Mapping[str, Tensor]) -> Mapping[str, Sequence[Any] | Tensor]:
        """The columns of predictions.csv. A tensor with several numbers a sample gives several."""
        return rows

    def phases(self) -> Sequence[Phase]:
        """The updates of one step, in order."""
        return [Phase(self.parameters())]

    def after_step(self) -> None:
        """Runs after the last phase, without gradients."""

    def trained_model(self) -> nn.Module:
        """What `load_run(folder).model` gives."""
        return self.model


def as_means(loss: Loss) -> dict[str, Mean]:
    means = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
    if "loss" not in means or not all(isinstance(mean, Mean) for mean in means.values()):
        raise RunFailed(
            'A loss must return a Mean, or a dict of them that holds "loss". '
            'Use Mean.of(values), with a value for each sample (reduction="none").'
        )
    return means
