"""Metrics travel as sums and counts, or as whole rows: never as a mean of means."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import distributed

Sums = dict[str, list[Any]]  # by name: [total, count] of a Mean, or [total] of a Sum
TERM = "\0"  # between a metric's name and the number of one of its terms


class samples_in_batch:
    """Goes around a task's `loss` or `evaluate`, to tell `Mean.of` the size of its batch."""

    now = 1

    def __init__(self, size: int) -> None:
        self.size = size

    def __enter__(self) -> None:
        self.before, samples_in_batch.now = samples_in_batch.now, self.size

    def __exit__(self, *_: object) -> None:
        samples_in_batch.now = self.before


class _Arithmetic:
    """What `Mean` and `Terms` have in common: they can be scaled, and added up."""

    @property
    def terms(self) -> "tuple[Mean, ...]":
        raise NotImplementedError

    def __add__(self, other: Any) -> "Mean | Terms":
        if not isinstance(other, _Arithmetic | Tensor | int | float | np.number):
            return NotImplemented
        if isinstance(other, int) and other == 0:  # with which `sum` begins
            return self * 1
        if not isinstance(other, _Arithmetic):
            if isinstance(other, Tensor) and other.numel() != 1:
                raise ValueError(
                    "Only a single number can be added to a Mean. Use Mean.of(values)."
                )
            other = Mean.of(torch.as_tensor(other).reshape(()))  # so it counts once for the batch
        return Terms((*self.terms, *other.terms))

    def __mul__(self, factor: Any) -> "Mean | Terms":
        if not isinstance(factor, Tensor | int | float | np.number):
            return NotImplemented
        by = factor if isinstance(factor, Tensor) else float(factor)
        scaled = tuple(Mean(term.total * by, term.count) for term in self.terms)
        return scaled[0] if len(scaled) == 1 else Terms(scaled)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Mean | Terms":
        return self * -1

    def __sub__(self, other: Any) -> "Mean | Terms":
        return self + -other

    def __rsub__(self, other: Any) -> "Mean | Terms":
        return -self + other

    def __truediv__(self, divisor: Any) -> "Mean | Terms":
        return self * (1 / divisor)


@dataclass(frozen=True)
class Mean(_Arithmetic):
    """An average that is still a sum and a count, so that ranks can add theirs up.

    Means can be scaled and added, as in `Mean.of(a) + 0.5 * Mean.of(b) + penalty`. Each term then
    keeps its own count, over the whole batch.
    """

    total: Tensor
    count: Tensor | float

    def __post_init__(self) -> None:
        for part in (self.total, self.count):
            if isinstance(part, Tensor) and part.numel() != 1:
                raise ValueError("A Mean's total and count are single numbers. Is .sum() missing?")

    @staticmethod
    def of(values: Tensor) -> "Mean":
        """The mean of all elements of `values`: one for each sample, token or pixel.

        A single number is taken for the mean over the batch, and so counts once for each sample.
        """
        if values.dtype in (torch.float16, torch.bfloat16):  # too coarse to add up in
            values = values.float()
        if values.ndim == 0:
            return Mean(values * samples_in_batch.now, samples_in_batch.now)
        return Mean(values.sum(), values.numel())

    @property
    def terms(self) -> "tuple[Mean, ...]":
        """As a sum of means, it has just one."""
        return (self,)

    def detach(self) -> "Mean":
        """The same mean, without its gradient."""
        return Mean(_detached(self.total), _detached(self.count))


@dataclass(frozen=True)
class Terms(_Arithmetic):
    """A sum of means. Each is divided by its own count, once that is known for all ranks."""

    means: tuple[Mean, ...]

    @property
    def terms(self) -> tuple[Mean, ...]:
        return self.means


@dataclass(frozen=True)
class Sum:
    """A number, such as tokens, that is added up over the ranks and the steps of a logged line."""

    total: Tensor | float

    def __post_init__(self) -> None:
        if isinstance(self.total, Tensor) and self.total.numel() != 1:
            raise ValueError("A Sum's total is a single number. Is .sum() missing?")

    def detach(self) -> "Sum":
        """The same sum, without its gradient."""
        return Sum(_detached(self.total))


Metrics = dict[str, Mean | Sum]


def term_by_term(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each term of a sum a name of its own. `all_reduce` adds their means up again."""
    apart = {}
    for name, metric in metrics.items():
        apart[name], *further = metric.terms if isinstance(metric, Terms) else [metric]
        apart |= {f"{name}{TERM}{number}": term for number, term in enumerate(further, 1)}
    return apart


@dataclass(frozen=True)
class Rows:
    """One row for each sample of a batch. `Task.score` gets them for the whole set, in order.

    Give it a tensor, or a list of any items, such as strings or tensors of unequal sizes.
    """

    tensor: Tensor | Sequence[Any]


class MetricAccumulator:
    """Adds up `Mean`s and `Sum`s. They stay on their device until `fetch` reads many at once.

    It rounds only once, at the end, so it does not matter which rank had which number. For that, a
    sum so far is a short list of floats: the rounded sum, what that has left out, and so on.
    """

    def __init__(self) -> None:
        self._waiting: dict[str, list[tuple[int, Any]]] = defaultdict(list)
        self._sums: Sums = {}

    def add(self, step: int, metrics: Mapping[str, Mean | Sum]) -> None:
        for name, metric in metrics.items():
            self._waiting[name].append((step, metric))

    def fetch(self) -> float:
        """Waits for the device. Returns the first step whose loss was not finite, or infinity."""
        first_bad = math.inf
        for name, entries in self._waiting.items():
            columns = [numbers(metric.total for _, metric in entries)]
            if isinstance(entries[0][1], Mean):
                columns.append(numbers(mean.count for _, mean in entries))
            counted = []
            for (step, _), total, *count in zip(entries, *columns, strict=True):
                # The mean of no samples is NaN, which is no fault.
                if count == [0] and math.isnan(total):
                    continue
                counted.append([total, *count])
                if name.rpartition("/")[2] == "loss" and not math.isfinite(total):
                    first_bad = min(first_bad, step)
            _add_up(self._sums, name, counted or [[0.0] * len(columns)])
        self._waiting.clear()
        return first_bad

    def all_gather_sums(self) -> Sums:
        """A collective: all ranks' sums, added up."""
        self.fetch()
        merged: Sums = {}
        for sums in distributed.all_gather_object(self._sums):
            for name, parts in sums.items():
                _add_up(merged, name, [parts])
        return merged

    def all_reduce(self) -> dict[str, float]:
        """A collective: the means and sums over all ranks since the last call."""
        sums, self._sums = self.all_gather_sums(), {}
        values: dict[str, float] = {}
        # Sorted, since the order in which the names arrive may depend on the ranks.
        for name in sorted(sums, key=lambda name: (not name.endswith("loss"), name)):
            total, *count = (terms[0] for terms in sums[name])
            name = name.partition(TERM)[0]
            if not count:
                values[name] = total
            elif count[0]:
                values[name] = values.get(name, 0.0) + total / count[0]
        return values

    def restore(self, sums: Sums) -> None:
        """Takes the sums of all ranks. Only rank 0 keeps them, so that they count once."""
        self._sums = sums if distributed.rank() == 0 else {}


def _add_up(sums: Sums, name: str, rows: list[list[Any]]) -> None:
    columns = zip(*rows, *([sums[name]] if name in sums else []), strict=True)
    sums[name] = [_exact_sum(_terms(column)) for column in columns]


def _terms(column: Iterable[float | list[float]]) -> list[float]:
    return [term for each in column for term in (each if isinstance(each, list) else [each])]


def _exact_sum(terms: list[float]) -> list[float]:
    if not_finite := [term for term in terms if not math.isfinite(term)]:
        return [sum(not_finite)]
    parts: list[float] = []
    while rest := math.fsum([*terms, *(-part for part in parts)]):
        parts.append(rest)
    return parts or [0.0]


def _detached(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else value


def numbers(values: Iterable[Any]) -> list[float]:
    """Python numbers. Tensors of one kind are read back together, in one copy."""
    read = list(values)
    places = defaultdict(list)
    for place, value in enumerate(read):
        if isinstance(value, Tensor):
            places[value.device, value.ndim, value.dtype].append(place)
    for alike in places.values():
        fetched = torch.stack([read[place] for place in alike]).flatten().tolist()
        for place, number in zip(alike, fetched, strict=True):
            read[place] = number
    return [float(number) for number in read]
