"""How the ranks share the work of a step. step.py knows only the two classes below.

ddp.py implements them, and so do slices.py and fsdp.py. They are not public, and may change.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor, nn

from ...utils.metrics import Metrics
from ..attributes import Attributes
from ..data import Batch
from ..task import Loss, Task


class ParallelLoss(ABC):
    """One phase's loss, with the communication that makes its gradient the whole batch's."""

    backward_inputs: list[nn.Parameter] | None = None  # what gets a gradient; None means all
    logs_shared_values = True  # whether this rank logs what is equal on all, such as grad_norm

    @abstractmethod
    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        """Yields each batch for one forward and one backward pass, and may act between them."""

    @abstractmethod
    def __call__(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The forward pass. Returns the number to call `backward` on, and what to log."""

    @abstractmethod
    def finish_gradients(self) -> None:
        """Leaves in `.grad` the gradient of the global batch's mean loss, times fp16's scale."""

    @abstractmethod
    def keep_to_own_weights(self) -> None:
        """Sets `backward_inputs`, so that no other phase's weights get a gradient."""


class Strategy(ABC):
    """A way to train one task on all ranks. Every rank makes the same calls, in the same order."""

    graph_warmup_steps: int  # how many steps must run eagerly before a CUDA graph is recorded

    @abstractmethod
    def set_up(self, task: Task) -> None:
        """Called once, before any optimizer is built. Gives all ranks the same start."""

    @abstractmethod
    def wrap(
        self, loss: Callable[[Batch], Loss], weights: list[nn.Parameter], scaler: torch.GradScaler
    ) -> ParallelLoss:
        """Called for each phase, and again whenever more of its weights start to train."""

    @abstractmethod
    def begin_step(self, steps_done: int, attributes: Attributes) -> None:
        """Seeds dropout and other noise from the step, so that a resumed run repeats them."""

    def around_step(self) -> AbstractContextManager:
        """Is left when the step ends, even with an error."""
        return nullcontext()

    @abstractmethod
    def after_step(self) -> None:
        """Makes equal whatever the next step reads. It runs outside the CUDA graph."""

    @abstractmethod
    def check(self, step: int) -> None:
        """Ends the run if the steps so far have set the ranks' weights or buffers apart."""

    @abstractmethod
    def synchronize(self) -> None:
        """Makes all weights and buffers equal, before they are scored or saved."""

    @abstractmethod
    def broadcast_weights(self) -> None:
        """Gives every rank rank 0's parameters and buffers, after other code had access to them."""
