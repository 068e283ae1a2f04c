"""A task's loss as a module, whose count travels with its gradient."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from ..utils import torch_private
from ..utils.errors import RunFailed
from ..utils.metrics import Mean, Metrics
from .batch_loss import BatchLoss, GoTo
from .data import Batch, Plan

TINY = 1e-12  # in place of a count of zero, which then gives a gradient of zero


class ParallelLoss(ABC):
    """One phase's loss, with the communication that makes its gradient the whole batch's."""

    backward_inputs: list[nn.Parameter] | None = None  # what gets a gradient; None means all
    go_to: GoTo | None = None  # if each piece has a start of its own, this gives it that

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


class LossModule(nn.Module):
    """The module that DDP wraps. DDP syncs only gradients that come from its module's `forward`.

    Plain DDP averages the ranks' mean losses. That is wrong if their counts differ, as with uneven
    batches or padded tokens. The right gradient is

        sum of all ranks' gradients of `total`  /  sum of all ranks' `count`.

    To get the second sum, we add `counter * count` to the loss. `counter` is always 0, so the loss
    stays as it is, but the gradient of `counter` is exactly `count`. DDP adds that up like any
    other gradient, in the same all-reduce. It also divides both sums by the number of ranks, which
    cancels in the quotient.
    """

    def __init__(
        self,
        loss: BatchLoss,
        weights: list[nn.Parameter],
        scaler: torch.GradScaler,
        plan: Plan,
        needs_every_gradient: bool,
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.counter = nn.Parameter(torch.zeros((), device=plan.device))
        self.loss = loss
        self.scaler, self.needs_every_gradient = scaler, needs_every_gradient
        self.unit = 1 / plan.batch_size  # cancels too, and keeps the sums small enough for fp16

    def forward(
        self, batch: Batch, only_zeros_for: list[nn.Parameter] | None = None
    ) -> tuple[Tensor, Metrics]:
        if only_zeros_for is not None:  # a pass that runs no loss, and just makes DDP communicate
            return self.zero(only_zeros_for), {}
        loss, metrics = self.loss(batch)
        total, count = self.total_of(loss), loss.detach().count
        return self.scaler.scale(total * self.unit) + self.counter * (count * self.unit), metrics

    def total_of(self, loss: Mean) -> Tensor:
        """A batch without labels may give a constant. Its rank must still join the all-reduce."""
        if isinstance(loss.total, Tensor) and loss.total.requires_grad:
            return loss.total
        if loss.count != 0 and loss.total != 0:
            raise RunFailed(
                "The loss has no gradient. Is it detached, computed under no_grad, or made from "
                "frozen weights alone?"
            )
        return self.zero(self.weights) if self.needs_every_gradient else self.counter * 0

    def zero(self, weights: Iterable[Tensor]) -> Tensor:
        """Zero, with a gradient of zero for each of these weights."""
        return sum((weight.sum().real for weight in weights), self.counter) * 0


def zero_gradients(weights: list[nn.Parameter]) -> None:
    """For a step in which no rank had a label. It is then the same on any number of ranks."""
    for weight in weights:
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None


def without_own_backward(
    module: nn.Module, batch: Batch, weights: list[nn.Parameter]
) -> tuple[Tensor, Metrics]:
    """The forward pass of a `LossModule`, or of DDP around it."""
    before = torch_private.gradient_marks(weights)
    outputs = module(batch)
    if torch_private.gradient_marks(weights) != before:
        raise RunFailed(
            "The loss calls backward() or zero_grad() itself. If the batch comes in pieces, or in "
            "fp16, that spoils the gradient. Use torch.autograd.grad."
        )
    return outputs
