"""Synced evaluation: every sample counts once, and every rank gets the same numbers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import Tensor

from ..utils import activity, distributed, seeding
from ..utils.errors import RunFailed
from ..utils.logging.media import Media
from ..utils.metrics import Mean, MetricAccumulator, Rows
from .data import Plan, Split
from .precision import autocast
from .task import Outputs, Task

ROWS_LIMIT = 4 * 2**30  # bytes of gathered rows; rank 0 needs about three times that in memory
FETCH_EVERY = 64  # batches, so that their small tensors do not pile up on the device


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    media: dict[str, Media]  # on rank 0 only
    rows: dict[str, Tensor]  # on rank 0 only, and only from `evaluate`


@dataclass(frozen=True)
class Validator:
    """A run's validation sets, and when they are scored."""

    splits: Mapping[str, Split]  # none, if the run has no validation
    every: int
    total: int  # the last step is always validated
    plan: Plan
    dtype: torch.dtype

    def is_due(self, step: int) -> bool:
        return bool(self.splits) and (step % self.every == 0 or step == self.total)

    def run(self, task: Task, wants_stop: Callable[[], bool]) -> Scores | None:
        with activity.timed("validation"):
            return evaluate_all(task, self.splits, self.plan, self.dtype, wants_stop)


def evaluate_all(
    task: Task,
    splits: Mapping[str, Split],
    plan: Plan,
    dtype: torch.dtype,
    wants_stop: Callable[[], bool] = lambda: False,
) -> Scores | None:
    """Scores each split under its own name. After a stop, none of them counts."""
    metrics: dict[str, float] = {}
    media: dict[str, Media] = {}
    for name, split in splits.items():
        scores = evaluate(task, split, name, plan, dtype, wants_stop)
        if scores is None:
            return None
        metrics |= scores.metrics
        media |= scores.media
        del scores  # its rows may take gigabytes
    return Scores(metrics, media, rows={})


def evaluate(
    task: Task,
    split: Split,
    name: str,
    plan: Plan,
    dtype: torch.dtype,
    wants_stop: Callable[[], bool] = lambda: False,
) -> Scores | None:
    """Scores `split`, or returns None if any rank was asked to stop before it was through."""
    # Each rank evaluates its own batches. Their numbers differ, so this loop holds no collective.
    sums, pieces, samples, row_bytes, stopped = MetricAccumulator(), [], 0, 0, False
    with eval_mode(task), distributed.alone():
        for turn, (size, batch) in enumerate(split.eval_batches(plan)):
            if stopped := wants_stop():
                break
            number = turn * plan.world_size + plan.rank  # the batch's place in the whole split
            seeding.seed_all("evaluate", plan.seed, number, device=plan.device)
            with autocast(plan.device, dtype):
                means, rows = _means_and_rows(task.evaluate(batch), size)
            sums.add(number, means)
            if (turn + 1) % FETCH_EVERY == 0:
                sums.fetch()
            pieces.append(rows)
            samples += size
            row_bytes += sum(row.nbytes for row in rows.values())
            _check_limit(row_bytes * (split.size / samples if split.size else plan.world_size))
            activity.current.batches += 1

    # The ranks add up their means, and send their rows to rank 0.
    reports = distributed.all_gather_object((stopped, samples))
    if any(stopped for stopped, _ in reports):
        return None
    metrics = {f"{name}/{key}": value for key, value in sums.all_reduce().items()}
    metrics[f"{name}/samples"] = sum(samples for _, samples in reports)
    with activity.slow("gathering rows"):
        rows = _in_dataset_order(distributed.gather_object(pieces))

    # Rank 0 scores the rows, and tells the others the numbers.
    media: dict[str, Media] = {}

    def score() -> dict[str, float]:
        seeding.seed_all("score", plan.seed, device=plan.device)
        with eval_mode(task):
            numbers, own_media = numbers_and_media(task.score(rows), name, "score()")
        media.update(own_media)
        return numbers

    metrics |= distributed.on_rank_zero("scoring", score)
    return Scores(metrics, media, rows)


@contextmanager
def eval_mode(task: Task) -> Iterator[None]:
    """Eval mode and no gradients. Afterwards, each module is in the mode that it was in."""
    modes = [(module, module.training) for module in task.modules()]
    try:
        task.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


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


def _means_and_rows(outputs: Outputs, size: int) -> tuple[dict[str, Mean], dict[str, Tensor]]:
    means, rows = {}, {}
    for key, output in outputs.items():
        if isinstance(output, Mean):
            means[key] = output
        elif isinstance(output, Rows) and output.tensor.shape[:1] == (size,):
            row = output.tensor
            if row.dtype == torch.bfloat16:  # NumPy, which `score` may use, does not have it
                row = row.float()
            rows[key] = row.to("cpu", copy=True)
        else:
            raise RunFailed(
                f"evaluate() must give {key!r} as a Mean, or as Rows with one row for each of "
                f"the batch's {size} samples."
            )
    return means, rows


def _check_limit(expected_bytes: float) -> None:
    if expected_bytes > ROWS_LIMIT:
        raise RunFailed(
            f"The task's Rows would take {expected_bytes / 2**30:.1f} GiB, and the limit is "
            f"{ROWS_LIMIT / 2**30:.0f} GiB. Return smaller rows or a Mean, or use a smaller split."
        )


def _in_dataset_order(by_rank: list[list[dict[str, Tensor]]]) -> dict[str, Tensor]:
    """The ranks took the batches in turn, so taking them back in turn restores the order."""
    batches = [rows for rows in chain.from_iterable(zip_longest(*by_rank)) if rows]
    names = batches[0] if batches else ()
    return {name: torch.cat([rows[name] for rows in batches]) for name in names}
