"""Which sample comes at each place of a run, from arithmetic alone."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import accumulate

import numpy as np

from ...engine.permutation import permuted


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
