"""Calls a task's loss for each piece of a batch, and makes a single `Mean` of its terms.

With a single term, the count can travel with the gradient: see loss_module.py. With several, each
must be divided by its own count before the backward pass. So the ranks first exchange the counts,
and for that, a rank with several pieces runs their forward passes twice. gathering.py looks ahead
in the same way.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from ..utils import distributed, seeding
from ..utils.errors import RunFailed
from ..utils.metrics import Mean, Metrics, Sum, Terms, numbers, samples_in_batch, term_by_term
from ..utils.objects.snapshot import Snapshot
from .data import Batch, NoSamples, copy_of
from .gathering import UNEVEN, GatherCache, Pass, Reached
from .task import Loss, Task

MEETING_SECONDS = 60  # for the other ranks to show that their loss has got several terms too
GoTo = Callable[[int], None]
UNEQUAL = (
    "The loss has more terms in some parts of the batch than in others, so they cannot be matched. "
    "Add every term in every batch. One that is empty, such as Mean.of(errors[mask]), adds nothing."
)


class BatchLoss:
    """One phase's loss. Every rank calls `begin`, and then this object for each of its pieces."""

    def __init__(self, task: Task, function: Callable[[Batch], Loss]) -> None:
        self.task, self.function = task, function
        self.has_had_terms: bool | None = None  # the same on all ranks. None before the first pass
        self.has_gathered = self.needs_autograd = False

    def begin(self, batches: list[Batch], sizes: list[int], go_to: GoTo | None) -> None:
        """`go_to` gives a piece its own start. Without one, each just follows the one before."""
        self.batches, self.sizes, self.go_to = batches, sizes, go_to
        self.has_own_starts = go_to is not None
        self.piece, self.is_settled = -1, False
        self.counts: list[Any] | None = None  # of each term in the whole batch, if it has several
        self.cache = GatherCache(self._look_ahead, keeps_order=self.has_own_starts)

    def expect_ranks_without_samples(self) -> None:
        """They cannot see that the loss has got a second term, so all ranks are asked again."""
        self.has_had_terms = self.has_had_terms or None

    def __call__(self, batch: Batch) -> tuple[Mean, Metrics]:
        """Returns this piece's loss, and all that the task gave, to be logged."""
        self.piece += 1
        if batch is NoSamples and self.has_gathered:
            raise RunFailed(UNEVEN)
        if self.go_to and not self.has_own_starts:
            self.go_to(self.piece)
        now = Pass(self.piece, may_look_ahead=self.piece == 0)
        try:
            metrics = self._measure(batch, now)
        except Reached:
            raise RunFailed(UNEVEN) from None

        loss, is_last = metrics["loss"], self.piece == len(self.batches) - 1
        if not self.is_settled and (is_last or now.got or not _is_blank(loss)):
            self.is_settled = True
            if self._may_have_terms(loss):
                self._count(loss)
        loss = metrics["loss"] = self._as_one_mean(loss)
        if self.cache.calls:
            if self.piece == 0:
                self.cache.find_gradients(loss, now, self._as_one_mean)
            loss = self.cache.with_own_rows(loss, now)
        return loss, term_by_term(metrics)

    def _gather(self, now: Pass, rows: torch.Tensor) -> torch.Tensor:
        """From here on, a piece must draw and see the same each time that it is run."""
        self.has_gathered = True
        if self.go_to is None:
            device, state = self.task.steps_done.device, Snapshot.of(self.task, with_buffers=True)
            with seeding.preserved(device):
                seed = int(torch.randint(2**62, (), device="cpu"))

            def go_to(piece: int) -> None:
                state.restore()  # or a queue would get the gathered rows once for each piece
                seeding.seed_all("piece", seed, piece, device=device)

            self.go_to = go_to
        return self.cache.gather(now, rows)

    def _measure(self, batch: Batch, now: Pass) -> dict[str, Any]:
        groups, before = distributed.groups, distributed.groups.gather_pieces
        groups.gather_pieces = partial(self._gather, now) if groups.to_allow_gather else None
        try:
            given = Mean(torch.zeros(()), 0) if batch is NoSamples else self.function(batch)
        finally:
            groups.gather_pieces = before
        metrics = dict(given) if isinstance(given, Mapping) else {"loss": given}
        are_metrics = all(isinstance(each, Mean | Terms | Sum) for each in metrics.values())
        if not (are_metrics and isinstance(metrics.get("loss"), Mean | Terms)):
            raise RunFailed(
                'A loss must return a Mean, or a dict of Means and Sums in which "loss" is a Mean. '
                'Use Mean.of(values), with a value for each sample (reduction="none").'
            )
        return metrics

    def _may_have_terms(self, loss: Mean | Terms) -> bool:
        """On any rank. As long as none has had several, this costs no communication."""
        is_sum = isinstance(loss, Terms)
        if self.has_had_terms is None:
            self.has_had_terms = bool(distributed.all_reduce_max([is_sum])[0])
        elif is_sum and not self.has_had_terms:
            if not distributed.all_come_within(MEETING_SECONDS):
                raise RunFailed(UNEQUAL)
            self.has_had_terms = True
        return self.has_had_terms

    def _count(self, loss: Mean | Terms) -> None:
        size = self.sizes[self.piece]
        if len(self.batches) == 1 and not distributed.connected():  # so it need not wait for a GPU
            if isinstance(loss, Terms):
                self.samples, self.counts = size, [term.detach().count for term in loss.terms]
            return
        later = self._look_ahead(lambda given, _: _counts_of(given))
        own = list(zip(self.sizes[self.piece :], [_counts_of(loss), *later], strict=True))
        pieces = [each for rank in distributed.all_gather_object(own) for each in rank if each[1]]
        lengths = {len(counts) for _, counts in pieces}
        if len(lengths) > 1:
            raise RunFailed(UNEQUAL)
        if max(lengths, default=1) > 1:
            self.samples = sum(size for size, _ in pieces)
            self.counts = [
                sum(each) for each in zip(*(counts for _, counts in pieces), strict=True)
            ]

    def _look_ahead(self, use: Callable[[Any, Any], Any], with_autograd: bool = False) -> list:
        """What `use` makes of the loss of each later piece. It leaves no trace in the task."""
        later = range(self.piece + 1, len(self.batches))
        if not later:
            return []
        before = Snapshot.of(self.task, with_buffers=True)
        autograd = torch.set_grad_enabled(with_autograd or self.needs_autograd)
        try:
            with autograd, seeding.preserved(self.task.steps_done.device):
                return [use(*self._look_at(piece)) for piece in later]
        except RuntimeError as error:
            if self.needs_autograd or "does not require grad" not in str(error):
                raise
            self.needs_autograd = True  # as a gradient penalty does
        finally:
            before.restore()
        return self._look_ahead(use)

    def _look_at(self, piece: int) -> tuple[Any, Pass | Reached]:
        if self.go_to:
            self.go_to(piece)
        now = Pass(piece, may_look_ahead=False)
        try:
            with samples_in_batch(self.sizes[piece]):
                return self._measure(copy_of(self.batches[piece]), now)["loss"], now
        except Reached as reached:
            return Mean(torch.zeros(()), 0), reached

    def _as_one_mean(self, loss: Mean | Terms) -> Mean:
        """The totals of all pieces, over their counts, give the sum of the terms' means."""
        if isinstance(loss, Mean) and (self.counts is None or _is_blank(loss)):
            return loss
        if self.counts is None or len(loss.terms) != len(self.counts):
            raise RunFailed(UNEQUAL)
        total: Any = 0
        for term, count in zip(loss.terms, self.counts, strict=True):
            is_empty = count == 0  # adding it makes the division safe, without an `if` on a tensor
            total = total + _without_nan_if_empty(term) * (self.samples / (count + is_empty))
        return Mean(total, self.sizes[self.piece])


def _is_blank(loss: Mean | Terms) -> bool:
    """A piece without samples or labels, whose loss need not have the others' terms."""
    return isinstance(loss, Mean) and not isinstance(loss.count, torch.Tensor) and loss.count == 0


def _counts_of(loss: Mean | Terms) -> list[float]:
    return [] if _is_blank(loss) else numbers(term.detach().count for term in loss.terms)


def _without_nan_if_empty(term: Mean) -> Any:
    if not isinstance(term.total, torch.Tensor):
        return term.total
    if isinstance(term.count, torch.Tensor):
        return torch.where(term.count != 0, term.total, 0)
    return term.total if term.count else term.total.nan_to_num() * 0
