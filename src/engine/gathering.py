"""`gather` for a batch that comes in pieces, which are never in memory together.

It is exact, in the way of GradCache:
1. When the first piece calls `gather`, the later ones are run up to the same call. That gives all
   rows, which are kept without their graphs.
2. Each piece's loss gives a gradient for those rows. Their sum is kept too.
3. In its real pass, each piece sends its own rows' part of that sum back through its model.

So with one call of `gather`, each later piece has three forward passes, and one backward pass.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..utils import distributed
from ..utils.errors import RunFailed
from ..utils.metrics import Mean

UNEVEN = (
    "Every piece of the batch must call gather() equally often. Do all have samples? If not, raise "
    "data.batch_size, or take out the samples that are None or unreadable."
)


class Reached(BaseException):
    """Ends a look at a piece. Not an Exception, so that the user's code does not catch it."""

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows


@dataclass
class _Call:
    """What is kept of one call of `gather` in the loss."""

    rows: Tensor  # of the whole batch
    places: list[slice]  # of each of this rank's pieces among them
    gradient: Tensor | None = None


@dataclass
class Pass:
    """One piece's forward pass. For each call of `gather`: what it gave, and what it got."""

    piece: int
    may_look_ahead: bool
    given: list[Tensor] = field(default_factory=list)
    got: list[Tensor] = field(default_factory=list)


class GatherCache:
    """Serves one phase's pieces, for one gradient."""

    def __init__(self, look_ahead: Callable[..., list], keeps_order: bool) -> None:
        """`look_ahead` gives what a function makes of each later piece's loss and `Pass`."""
        self.look_ahead, self.keeps_order = look_ahead, keeps_order
        self.calls: list[_Call] = []

    def gather(self, now: Pass, rows: Tensor) -> Tensor:
        if len(now.got) == len(self.calls):
            if not now.may_look_ahead:
                raise Reached(rows)
            self._collect(rows)
        whole = self.calls[len(now.got)].rows.clone().requires_grad_(rows.requires_grad)
        now.given.append(rows)
        now.got.append(whole)
        return whole * 1 if whole.requires_grad else whole  # the task may change it in place

    def _collect(self, first: Tensor) -> None:
        def rows_of(_: Any, now: Pass | Reached) -> Tensor:
            if not isinstance(now, Reached):
                raise RunFailed(UNEVEN)
            return now.rows

        own = [rows.detach().cpu().clone() for rows in (first, *self.look_ahead(rows_of))]
        by_rank = distributed.all_gather_object(own)
        start = sum(len(rows) for rank in by_rank[: distributed.rank()] for rows in rank)
        places = []
        for rows in own:
            places.append(slice(start, start := start + len(rows)))
        whole = torch.cat([rows for rank in by_rank for rows in rank])
        self.calls.append(_Call(whole.to(first.device), places))

    def find_gradients(self, loss: Mean, first: Pass, as_one_mean: Callable[[Any], Mean]) -> None:
        """Called once the first piece has its loss."""
        trained = [number for number, rows in enumerate(first.given) if rows.requires_grad]
        if not trained:
            return
        for number in trained[1:]:
            earlier = [first.got[each] for each in trained if each < number]
            if any(each is not None for each in _gradients(first.given[number].sum(), earlier)):
                raise RunFailed(
                    "The loss gathers what it has worked out from an earlier gather(). That needs "
                    "the batch in one piece. Gather only once, and compute the rest from that."
                )

        def gradients_of(mean: Mean, now: Pass | Reached) -> list[Tensor]:
            if isinstance(now, Reached) or len(now.got) != len(self.calls):
                raise RunFailed(UNEVEN)
            leaves = [now.got[number] for number in trained]
            found = zip(_gradients(mean.total, leaves), leaves, strict=True)
            return [(torch.zeros_like(x) if each is None else each).float() for each, x in found]

        later = self.look_ahead(lambda given, now: gradients_of(as_one_mean(given), now), True)
        for place, number in enumerate(trained):
            own = [piece[place] for piece in (gradients_of(loss, first), *later)]
            # For the same bits on any number of ranks, no rank may add up its own pieces first.
            own = [each.cpu() for each in (own if self.keeps_order else [sum(own[1:], own[0])])]
            every = [each for rank in distributed.all_gather_object(own) for each in rank]
            self.calls[number].gradient = sum(every[1:], every[0]).to(first.got[number].device)

    def with_own_rows(self, loss: Mean, now: Pass) -> Mean:
        """The same value, whose backward pass also gives this piece's rows their gradient."""
        if len(now.got) != len(self.calls):
            raise RunFailed(UNEVEN)
        total = loss.total
        for call, rows in zip(self.calls, now.given, strict=True):
            if call.gradient is not None:
                product = (rows * call.gradient[call.places[now.piece]]).sum()
                total = total + (product - product.detach())
        return Mean(total, loss.count)


def _gradients(total: Any, leaves: list[Tensor]) -> tuple[Tensor | None, ...]:
    if not (isinstance(total, Tensor) and total.requires_grad):
        return (None,) * len(leaves)
    return torch.autograd.grad(total, leaves, retain_graph=True, allow_unused=True)
