"""Synced evaluation: every sample counts once, and every rank gets the same numbers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, zip_longest

import torch
from torch import Tensor

from ..utils import activity, distributed, seeding
from ..utils.errors import RunFailed
from ..utils.logging.media import Media
from ..utils.metrics import Mean, MetricAccumulator, Rows
from .data import Plan, Split
from .task import Outputs, Task
from .update import autocast

ROWS_LIMIT = 4 * 2**30  # bytes of gathered rows; rank 0 needs about three times that in memory


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]
    media: dict[str, Media]  # on rank 0 only
    rows: dict[str, Tensor]  # on rank 0 only


def evaluate(
    task: Task,
    split: Split,
    name: str,
    plan: Plan,
    dtype: torch.dtype,
    wants_stop: Callable[[], bool] = lambda: False,
) -> Scores | None:
    """Scores `split`, or returns None if any rank was asked to stop before it was through."""
    window, pieces, samples, row_bytes, stopped = MetricAccumulator(), [], 0, 0, False
    with eval_mode(task):
        # The ranks have unequal numbers of batches, so this loop holds no collective.
        for turn, (size, batch) in enumerate(split.eval_batches(plan)):
            if stopped := wants_stop():
                break
            number = turn * plan.world_size + plan.rank
            seeding.seed_all("evaluate", plan.seed, number, device=plan.device)
            with autocast(plan.device, dtype):
                means, rows = _sort_outputs(task.evaluate(batch), size)
            window.add(number, means)
            if turn % 64 == 63:
                window.drain()
            pieces.append(rows)
            samples += size
            row_bytes += sum(row.nbytes for row in rows.values())
            _check_limit(row_bytes * (split.size / samples if split.size else plan.world_size))
            activity.current.batches += 1

    reports = distributed.all_gather_object((stopped, samples))
    if any(stopped for stopped, _ in reports):
        return None
    metrics = window.reduce() | {"samples": sum(samples for _, samples in reports)}
    with activity.slow("gathering rows"):
        rows = _in_dataset_order(distributed.gather_object(pieces))

    media: dict[str, Media] = {}

    def score() -> dict[str, float]:
        seeding.seed_all("score", plan.seed, device=plan.device)
        with eval_mode(task):
            scored = task.score(rows)
        media.update({f"{name}/{k}": v for k, v in scored.items() if isinstance(v, Media)})
        return {k: _number(k, v) for k, v in scored.items() if not isinstance(v, Media)}

    metrics |= distributed.on_rank_zero("scoring", score)
    return Scores({f"{name}/{key}": value for key, value in metrics.items()}, media, rows)


@contextmanager
def eval_mode(task: Task) -> Iterator[None]:
    modes = [(module, module.training) for module in task.modules()]
    try:
        task.eval()
        with torch.no_grad(), distributed.alone():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _sort_outputs(outputs: Outputs, size: int) -> tuple[dict[str, Mean], dict[str, Tensor]]:
    means, rows = {}, {}
    for key, output in outputs.items():
        if isinstance(output, Mean):
            means[key] = output
        elif isinstance(output, Rows) and output.tensor.shape[:1] == (size,):
            row = output.tensor
            rows[key] = (row.float() if row.dtype == torch.bfloat16 else row).to("cpu", copy=True)
        else:
            raise RunFailed(
                f"evaluate() must give {key!r} as a Mean, or as Rows with one row for each of "
                f"the batch's {size} samples."
            )
    return means, rows


def _number(key: str, value: float | Tensor) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise RunFailed(
            f"score() must give {key!r} as one number, or as an Image, Text or Table."
        ) from None


def _check_limit(expected_bytes: float) -> None:
    if expected_bytes > ROWS_LIMIT:
        raise RunFailed(
            f"The task's Rows would take {expected_bytes / 2**30:.1f} GiB, and the limit is "
            f"{ROWS_LIMIT / 2**30:.0f} GiB. Return smaller rows or a Mean, or use a smaller split."
        )


def _in_dataset_order(by_rank: list[list[dict[str, Tensor]]]) -> dict[str, Tensor]:
    batches = [rows for rows in chain.from_iterable(zip_longest(*by_rank)) if rows]
    names = batches[0] if batches else ()
    return {name: torch.cat([rows[name] for rows in batches]) for name in names}
