"""Metrics travel as sums and counts, or as whole rows: never as a mean of means."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from . import distributed

Sums = dict[str, list[float]]  # name -> [total, count]


@dataclass(frozen=True)
class Mean:
    """An average that is still a sum and a count, so that ranks can add theirs up."""

    total: Tensor
    count: Tensor | float

    def __post_init__(self) -> None:
        for part in (self.total, self.count):
            if isinstance(part, Tensor) and part.numel() != 1:
                raise ValueError("A Mean's total and count are single numbers. Is .sum() missing?")

    @staticmethod
    def of(values: Tensor) -> "Mean":
        """The mean of all elements of `values`: one for each sample, token or pixel."""
        if values.ndim == 0:
            advice = 'Give it a value for each sample (reduction="none"), or write Mean(value, 1).'
            warnings.warn(
                f"Mean.of got one number, so this is a mean of means. {advice}", stacklevel=2
            )
        half = values.dtype in (torch.float16, torch.bfloat16)  # too coarse to add up in
        return Mean((values.float() if half else values).sum(), values.numel())

    def detach(self) -> "Mean":
        """The same mean, without its gradient."""
        count = self.count.detach() if isinstance(self.count, Tensor) else self.count
        return Mean(self.total.detach(), count)


@dataclass(frozen=True)
class Rows:
    """One row for each sample of a batch. `Task.score` gets them for the whole set, in order."""

    tensor: Tensor


class MetricAccumulator:
    """Adds up `Mean`s. They stay on their device until `fetch` reads many at once."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[tuple[int, Mean]]] = defaultdict(list)
        self._sums: Sums = {}

    def add(self, step: int, means: Mapping[str, Mean]) -> None:
        for name, mean in means.items():
            self._waiting[name].append((step, mean))

    def fetch(self) -> float:
        """Waits for the device. Returns the first step whose loss was not finite, or infinity."""
        first_bad = math.inf
        for name, entries in self._waiting.items():
            totals = _numbers([mean.total for _, mean in entries])
            counts = _numbers([mean.count for _, mean in entries])
            sums = self._sums.setdefault(name, [0.0, 0.0])
            for (step, _), total, count in zip(entries, totals, counts, strict=True):
                sums[0] += total
                sums[1] += count
                if name.rpartition("/")[2] == "loss" and not math.isfinite(total):
                    first_bad = min(first_bad, step)
        self._waiting.clear()
        return first_bad

    def all_gather_sums(self) -> Sums:
        """A collective: all ranks' sums, added in rank order so that each gets the same bits."""
        self.fetch()
        merged: Sums = {}
        for sums in distributed.all_gather_object(self._sums):
            for name, (total, count) in sums.items():
                so_far = merged.get(name, [0.0, 0.0])
                merged[name] = [so_far[0] + total, so_far[1] + count]
        return merged

    def all_reduce(self) -> dict[str, float]:
        """A collective: the means over all ranks since the last call."""
        sums, self._sums = self.all_gather_sums(), {}
        return {name: total / count for name, (total, count) in sums.items() if count}

    def restore(self, sums: Sums) -> None:
        """Takes the sums of all ranks. Only rank 0 keeps them, so that they count once."""
        self._sums = sums if distributed.rank() == 0 else {}


def _numbers(values: Iterable[Tensor | float]) -> list[float]:
    values = list(values)
    tensors = [value for value in values if isinstance(value, Tensor)]
    fetched = iter(torch.stack(tensors).flatten().tolist() if tensors else ())
    return [next(fetched) if isinstance(value, Tensor) else value for value in values]
