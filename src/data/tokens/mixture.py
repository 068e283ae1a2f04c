"""Several sources as one: which sample comes at each place of a run, and how scores are joined."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from itertools import accumulate, count
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset

from ...engine.data import Plan, Split
from ...loading.indexed import IndexedSplit
from ...utils.permutation import permuted


class Mixture:
    """Sources take turns by weight. Each goes through its own epochs, in an order of its own."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float]) -> None:
        self.sizes, self.starts = sizes, list(accumulate(sizes, initial=0))
        exact = [Fraction(str(weight)) for weight in weights]  # 0.1 is one tenth
        scale = math.lcm(*(each.denominator for each in exact))
        self.weights = [int(each * scale) for each in exact]

    def turn(self, place: int) -> tuple[int, int]:
        """The source at this place, and how many samples it has given before."""
        left = sum(self.weights)
        for source, weight in enumerate(self.weights):
            # It has a turn whenever its share of the places so far reaches the next whole number.
            before = place * weight // left
            if (place + 1) * weight // left > before:
                return source, before
            place, left = place - before, left - weight  # the later sources share the other places
        raise AssertionError("the last source takes every place that is left")

    def indices(self, places: Iterable[int], seed: int) -> np.ndarray:
        """Into all sources' samples, one source after another."""
        groups = defaultdict(list)
        for number, place in enumerate(places):
            source, before = self.turn(place)
            epoch, within = divmod(before, self.sizes[source])
            groups[source, epoch].append((number, within))
        indices = np.empty(sum(map(len, groups.values())), np.int64)
        for (source, epoch), members in groups.items():
            numbers, withins = np.array(members).T
            shuffled = permuted(withins, self.sizes[source], "tokens", seed, source, epoch)
            indices[numbers] = self.starts[source] + shuffled
        return indices


class MixedSplit(IndexedSplit):
    order_is_computed = True

    def __init__(self, parts: Sequence[Any], weights: list[float]) -> None:
        super().__init__(ConcatDataset(parts))
        self.mixture = Mixture([len(part) for part in parts], weights)

    def order(self, plan: Plan, start: int) -> Iterator[np.ndarray]:
        for first in count(start * plan.batch_size, plan.batch_size):
            yield self.mixture.indices(range(first, first + plan.batch_size), plan.seed)


class WeighedSplit(IndexedSplit):
    """Each source is scored whole, and its scores count by its weight."""

    def __init__(self, parts: Mapping[str, IndexedSplit], weights: Mapping[str, float]) -> None:
        super().__init__(ConcatDataset([part.dataset for part in parts.values()]))
        self.parts, self.shares = parts, [weights[name] for name in parts]

    def mixed(self, metrics: Mapping[str, float]) -> dict[str, float]:
        first, scores = f"{next(iter(self.parts))}/", {}
        for key in (name.removeprefix(first) for name in metrics if name.startswith(first)):
            values = [metrics.get(f"{part}/{key}", math.nan) for part in self.parts]
            if key == "samples":
                scores[key] = sum(values)
            elif key == "perplexity":  # so that it is still e to the power of the loss
                scores[key] = float(np.exp(np.average(np.log(values), weights=self.shares)))
            else:
                scores[key] = float(np.average(values, weights=self.shares))
        return scores


def in_proportion(parts: Mapping[str, IndexedSplit], weights: Mapping[str, float]) -> Split:
    """The `val` of an earlier release's run: as many samples as the weights allow, none twice."""
    whole: ConcatDataset = ConcatDataset([part.dataset for part in parts.values()])
    scale = min(part.size / weights[name] for name, part in parts.items())
    starts = [0, *whole.cumulative_sizes]
    counts = [max(round(scale * weights[name]), 1) for name in parts]
    turns = [
        ((n + 0.5) / size, starts[k] + n) for k, size in enumerate(counts) for n in range(size)
    ]
    return IndexedSplit(whole, [index for _, index in sorted(turns)])
