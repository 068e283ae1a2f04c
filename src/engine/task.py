"""What the engine asks of a task: a loss, metrics, and which parameters to train."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ..utils.logging.media import Media
from ..utils.metrics import Mean, Rows, Sum, Terms
from .data import Batch
from .schedules import Schedule

# A mapping holds "loss". Its other entries are only logged.
Loss = Mean | Terms | Mapping[str, Mean | Terms | Sum]
Outputs = Mapping[str, Mean | Terms | Sum | Rows]
"""What `Task.evaluate` returns for one batch, by name."""
OptimizerFactory = Callable[..., torch.optim.Optimizer]
SchedulerFactory = Callable[[torch.optim.Optimizer], torch.optim.lr_scheduler.LRScheduler]


class Backward(Protocol):
    def __call__(self, loss: Callable[[Batch], Loss] | None = None) -> Tensor:
        """Replaces `.grad` with the whole batch's gradient of `loss`, and returns that loss."""


@dataclass(frozen=True)
class Phase:
    """One loss with its backward pass and update. What is left out comes from the task or config.

    Beside an optimizer's own options, a parameter group may set "lr_scale", "frozen_steps" (it
    starts to train after so many steps) and "optimizer" (another one, for this group).
    """

    parameters: Iterable[Any]  # parameters, or groups of them
    optimizer: OptimizerFactory | None = None
    schedule: Schedule | SchedulerFactory | None = None
    loss: Callable[[Batch], Loss] | None = None
    name: str = ""  # in metrics: train/NAME/loss
    gradients: Callable[[Backward], Any] | None = None  # see `Task.gradients`


class Task(nn.Module):
    """A model with its loss and its metrics. Write it as for one process: it never sees ranks."""

    steps_done: Tensor  # on the device, so that the loss can use it without waiting for the GPU

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model: Any = model
        self.register_buffer("steps_done", torch.tensor(0), persistent=False)

    def loss(self, batch: Batch) -> Loss:
        """The training loss of one batch: a `Mean`, or a dict with "loss" and more to log."""
        raise NotImplementedError(f"{type(self).__name__} needs a loss(batch) method.")

    def evaluate(self, batch: Batch) -> Outputs:
        """Measures one batch, in eval mode and without gradients."""
        loss = self.loss(batch)
        return {"loss": loss} if isinstance(loss, Mean | Terms) else loss

    def score(self, rows: Mapping[str, Any]) -> Mapping[str, float | Tensor | Media]:
        """Runs once for each evaluation, with the `Rows` of the whole set, on the CPU."""
        return {}

    def predictions(self, rows: Mapping[str, Any]) -> Mapping[str, Sequence[Any] | Tensor]:
        """The columns of predictions.csv. A tensor with several numbers a sample gives several."""
        return rows

    def phases(self) -> Sequence[Phase]:
        """The updates of one step, in order."""
        return [Phase(self.parameters())]

    def gradients(self, backward: Backward) -> Mapping[str, float | Tensor] | None:
        """Leaves in `.grad` what the optimizer is to use. What it returns is logged.

        Each call of `backward()` gives the true gradient of the whole batch, with the same dropout.
        Between the calls, you may change weights and gradients, and all ranks draw the same.
        """
        backward()
        return None

    def after_step(self) -> None:
        """Runs after the last phase, without gradients."""

    def trained_model(self) -> nn.Module:
        """What `load_run(folder).model` gives."""
        return self.model

    def export_best(self, folder: Path) -> None:
        """Writes the model for other tools. Rank 0 calls it at the end, with the best weights."""


def has_export(task: Task) -> bool:
    return type(task).export_best is not Task.export_best


def has_after_step(task: Task) -> bool:
    return type(task).after_step is not Task.after_step


def has_own_gradients(task: Task) -> bool:
    return type(task).gradients is not Task.gradients
