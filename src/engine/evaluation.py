"""Synced evaluation: every sample counts once, and every rank gets the same numbers."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from ..utils import activity, distributed, seeding, signals
from ..utils.errors import Interrupted, RunFailed
from ..utils.logging.console import warn
from ..utils.logging.media import Media
from ..utils.metrics import (
    Mean,
    MetricAccumulator,
    Metrics,
    Rows,
    Sum,
    samples_in_batch,
    term_by_term,
)
from ..utils.objects.snapshot import Snapshot, copy_unless_large
from . import metric_objects, rows, weights
from .attributes import Attributes
from .data import Batch, Incomplete, Plan, Split, is_sharded
from .ddp import DDP
from .modes import eval_mode
from .precision import autocast
from .rows import Column, Piece
from .task import Outputs, Task

FETCH_EVERY = 64  # batches, so that their small tensors do not pile up on the device


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    media: dict[str, Media]  # on rank 0 only
    unreadable: dict[str, str]  # the samples that were skipped, each with its error
    # On rank 0 only, and only for a single split:
    rows: dict[str, Column] = field(default_factory=dict)
    places: np.ndarray | None = None  # of each row in the split


@dataclass
class Validator:
    """A run's validation sets, and when they are scored."""

    splits: Mapping[str, Split]  # none, if the run has no validation
    every: int
    total: int  # the last step is always validated
    evaluator: "Evaluator"
    attributes: Attributes

    def is_due(self, step: int) -> bool:
        return bool(self.splits) and (step % self.every == 0 or step == self.total)

    def run(self, task: Task, wants_stop: Callable[[], bool]) -> Scores | None:
        with activity.timed("validation"), metric_objects.not_computing_partial_ones(task):
            before, attributes = _marks(task), self.attributes.before_validation()
            scores = self.evaluator.score_all(task, self.splits, wants_stop)
            self.attributes.after_validation(attributes, is_complete=scores is not None)
        # The task's code may have been cut short with other weights in place, such as an average.
        if scores is None and signals.stop.has_cut_short and _marks(task) != before:
            details = "It ends without saving again: the validation was changing the weights."
            raise Interrupted(signals.stop.number, details)
        return scores


def _marks(task: Task) -> list[float]:
    return weights.checksums([*task.parameters(), *weights.buffers_by_name(task).values()]).tolist()


def kept_outside_the_model(task: Task, since: Snapshot) -> list[str]:
    """What has changed. Inside the model, only buffers count: the rest are usually caches."""
    buffers = {f"task.{name}" for name in weights.buffers_by_name(task)}
    names = (change.name for change in since.changes())
    return [name for name in names if name in buffers or not name.startswith("task.model.")]


def _never() -> bool:
    return False


@dataclass
class _Share:
    """What one rank has measured of a split."""

    sums: MetricAccumulator = field(default_factory=MetricAccumulator)
    pieces: list[Piece] = field(default_factory=list)
    samples: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    stopped: bool = False


@dataclass
class Evaluator:
    plan: Plan
    dtype: torch.dtype
    strategy: DDP
    # For a task whose `evaluate` keeps state, such as a metric object. It must see every batch.
    on_rank_zero: bool = False
    has_warned: bool = False

    def score_all(
        self, task: Task, splits: Mapping[str, Split], wants_stop: Callable[[], bool] = _never
    ) -> Scores | None:
        """Scores each split under its own name. After a stop, none of them counts."""
        merged, scored = Scores({}, {}, {}), dict[str, Split]()
        for name, split in splits.items():
            scored |= split.parts or {name: split}
        for name, split in scored.items():
            scores = self.score(task, split, name, wants_stop)
            if scores is None:
                return None
            merged.metrics.update(scores.metrics)
            merged.media.update(scores.media)
            merged.unreadable.update(scores.unreadable)
            del scores  # its rows may take gigabytes
        mixed = {
            f"{n}/{k}": v for n, s in splits.items() for k, v in s.mixed(merged.metrics).items()
        }
        return replace(merged, metrics=mixed | merged.metrics)

    def score(
        self, task: Task, split: Split, name: str, wants_stop: Callable[[], bool] = _never
    ) -> Scores | None:
        """Scores `split`, or returns None if any rank was asked to stop before it was through."""
        with self.strategy.whole_weights(task), eval_mode(task):
            if self.plan.world_size == 1 or self.on_rank_zero:
                whole = replace(self.plan, world_size=1)
                share = _Share()
                if self.plan.rank == 0:
                    share = self._evaluate_batches(task, split, name, whole, wants_stop)
            else:
                before = Snapshot.of(task, with_buffers=True, remember=copy_unless_large)
                share = self._evaluate_batches(task, split, name, self.plan, wants_stop)
                share.stopped |= not self._catch_up_if_needed(task, split, name, before, wants_stop)

            # The ranks add up their means, and send their rows to rank 0.
            own = share.stopped, share.samples, share.unreadable
            stopped, samples, unreadable = zip(*distributed.all_gather_object(own), strict=True)
            if any(stopped):
                return None
            metrics = {f"{name}/{key}": value for key, value in share.sums.all_reduce().items()}
            with activity.slow("gathering rows"):
                columns, places = rows.in_dataset_order(distributed.gather_object(share.pieces))

            # Rank 0 scores the rows, and tells the others the numbers.
            media: dict[str, Media] = {}

            def score() -> dict[str, float] | None:
                seeding.seed_all("score", self.plan.seed, device=self.plan.device)
                with suppress(signals.CutShort), signals.leaving_if_stuck(signals.EVALUATION):
                    with distributed.as_one_process():
                        returned = task.score(columns)
                    numbers, own_media = numbers_and_media(returned, name, "score()")
                    media.update(own_media)
                    count = f"{name}/samples"  # unless the task uses that name itself
                    is_free = count not in metrics and count not in media
                    return ({count: sum(samples)} if is_free else {}) | numbers
                return None

            if (scored := distributed.on_rank_zero("scoring", score)) is None:
                return None
            metrics |= scored
        skipped = {sample: error for each in unreadable for sample, error in each.items()}
        return Scores(metrics, media, skipped, columns, places)

    def _catch_up_if_needed(
        self, task: Task, split: Split, name: str, before: Snapshot, stop: Callable[[], bool]
    ) -> bool:
        """The trial before training sees one batch, but a task may keep state of a rare sample.

        Rank 0 then evaluates the other ranks' batches too. Next time, it takes them all at once.
        Returns False if a stop came first.
        """
        own = kept_outside_the_model(task, before)
        kept = [each for names in distributed.all_gather_object(own)[1:] for each in names]
        if not kept or not self.take_on_rank_zero(kept[0], [split]):
            return True
        others = range(1, self.plan.world_size) if self.plan.rank == 0 else ()
        plans = (replace(self.plan, rank=rank) for rank in others)
        return not any(self._evaluate_batches(task, split, name, p, stop).stopped for p in plans)

    def take_on_rank_zero(self, kept: str, splits: Iterable[Split]) -> bool:
        """For a task whose `evaluate` changes `kept`. False if rank 0 cannot read all batches."""
        self.on_rank_zero = not any(map(is_sharded, splits))
        result = "rank 0 evaluates every batch itself"
        if not self.on_rank_zero:
            result = "with a sharded stream, score() sees only rank 0's part of it"
        if not self.has_warned:
            self.has_warned = True
            warn(
                f"evaluate() changes {kept}, so {result}. To use all ranks, return Rows instead, "
                "and work the metric out in score()."
            )
        return self.on_rank_zero

    def _evaluate_batches(
        self, task: Task, split: Split, name: str, plan: Plan, wants_stop: Callable[[], bool]
    ) -> _Share:
        """The ranks have different numbers of batches, so this loop holds no collective."""
        share, row_bytes = _Share(stopped=True), 0
        whole = split.size and min(split.size, plan.eval_samples or split.size)
        stuck = signals.leaving_if_stuck(signals.EVALUATION)
        with distributed.alone(), suppress(signals.CutShort), stuck:
            for turn, (size, batch) in enumerate(split.eval_batches(plan)):
                if wants_stop():
                    return share
                piece = Piece(kept=[True] * size)
                if isinstance(batch, Incomplete):
                    share.unreadable |= batch.unreadable_in(name)
                    piece.kept, batch = batch.kept, batch.batch
                share.pieces.append(piece)
                activity.current.batches += 1
                if size == 0:
                    continue

                number = turn * plan.world_size + plan.rank  # the batch's place in the whole split
                seeding.seed_all("evaluate", plan.seed, number, device=plan.device)
                share.sums.add(number, self.evaluate_batch(task, batch, piece))
                if (turn + 1) % FETCH_EVERY == 0:
                    share.sums.fetch()

                share.samples += size
                row_bytes += piece.size_in_bytes()
                rows.check_limit(row_bytes * (whole / share.samples if whole else plan.world_size))
            share.stopped = False
        return share

    def evaluate_batch(self, task: Task, batch: Batch, piece: Piece) -> Metrics:
        """Adds the batch's `Rows` to `piece`, and returns the rest."""
        # torchmetrics would wait for the other ranks, which are at other batches, or at none.
        hides_ranks = "torchmetrics" in sys.modules or activity.current.alone or self.on_rank_zero
        hiding = distributed.as_one_process() if hides_ranks else nullcontext()
        with hiding, autocast(self.plan.device, self.dtype), samples_in_batch(sum(piece.kept)):
            return _sort_outputs(task.evaluate(batch), piece)


def _sort_outputs(outputs: Outputs, piece: Piece) -> Metrics:
    metrics: Metrics = {}
    for key, output in term_by_term(outputs).items():
        if isinstance(output, Rows):
            piece.add(key, output)
        elif isinstance(output, Mean | Sum):
            metrics[key] = output
        else:
            raise RunFailed(f"evaluate() must give {key!r} as a Mean, a Sum or Rows.")
    return metrics


def numbers_and_media(
    values: Mapping[str, Any] | None, prefix: str, source: str
) -> tuple[dict[str, float], dict[str, Media]]:
    """Sorts what `source`, the user's code, has returned. Each key gets `prefix/` in front."""
    if not isinstance(values, Mapping | None):
        raise RunFailed(f"{source} must return a dict, not a {type(values).__name__}.")
    numbers, media = {}, {}
    for key, value in (values or {}).items():
        if isinstance(value, Media):
            media[f"{prefix}/{key}"] = value
            continue
        try:
            numbers[f"{prefix}/{key}"] = float(value)
        except (TypeError, ValueError, RuntimeError):
            raise RunFailed(
                f"{source} must give {key!r} as one number, or as an Image, Text, Table or "
                "Histogram."
            ) from None
    return numbers, media
