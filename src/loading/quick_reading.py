"""Reads samples as if `random`, NumPy and torch were seeded for each one, but faster.

Seeding all three takes longer than reading a small sample. So only those are seeded that the
dataset draws from. If another one has moved after a batch, that batch is read again, and the
generator is seeded from then on. While none is in use, `__getitems__` can read a batch at once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from ..utils import seeding, signals
from . import probes
from .generators import OwnGenerators
from .samples import transformed

COMPARED_SAMPLES = 32
MARK = seeding.derive("not drawn from")  # a seed that no dataset would choose itself


@cache
def _first_draw(generator: seeding.HostGenerator) -> float:
    """After the seed `MARK`. To draw once is quicker than to copy a generator's state."""
    generator.seed(MARK)
    return generator.draw()


def _digest(sample: Any) -> object:
    """A sample that cannot be seen whole equals no other."""
    content = probes.content(sample)
    return object() if probes.UNSEEN in content else (type(sample), probes.digest(content))


class QuickReader:
    def __init__(self, dataset: Any, transform: Callable | None, own: OwnGenerators) -> None:
        self.dataset, self.transform, self.own = dataset, transform, own
        self.seeded: list[seeding.HostGenerator] = []
        self.unseeded = list(seeding.HOST_GENERATORS)
        self.left_to_compare, self.has_differed = COMPARED_SAMPLES, False

    @property
    def is_trusted(self) -> bool:
        return not (self.left_to_compare or self.has_differed)

    def read(self, positions: list[int], purpose: tuple, first: int) -> list[Any] | None:
        """`first` is the first sample's place in the run. None, if anything goes wrong."""
        while True:
            expected = {generator: _first_draw(generator) for generator in self.unseeded}
            for generator in self.unseeded:
                generator.seed(MARK)
            try:
                samples = self._read_once(positions, purpose, first)
            except Exception:
                if signals.stop.has_cut_short:  # the watchdog is ending a read that hangs
                    raise
                return None
            moved = [generator for generator, draw in expected.items() if generator.draw() != draw]
            if not moved:
                last_seed = seeding.derive(*purpose, first + len(positions) - 1)
                for generator in self.unseeded:  # as `collate` would find them after the slow way
                    generator.seed(last_seed)
                return samples if type(samples) is list and len(samples) == len(positions) else None
            self.seeded += moved
            self.unseeded = [generator for generator in self.unseeded if generator not in moved]

    def _read_once(self, positions: list[int], purpose: tuple, first: int) -> list[Any]:
        dataset, transform = self.dataset, self.transform
        if self.seeded or self.own.found:
            samples = []
            for place, position in enumerate(positions, first):
                seed = seeding.derive(*purpose, place)
                for generator in self.seeded:
                    generator.seed(seed)
                if self.own.found:
                    self.own.seed(*purpose, place)
                samples.append(transformed(dataset[position], transform))
            return samples
        if getattr(dataset, "__getitems__", None):
            samples = dataset.__getitems__(positions)
        else:
            samples = [dataset[position] for position in positions]
        return samples if transform is None else [transformed(each, transform) for each in samples]

    def digests_to_compare(self, samples: list[Any]) -> list[object]:
        """Of samples that were read the slow way. Take them before `collate` can change any."""
        return [] if self.has_differed else list(map(_digest, samples[: self.left_to_compare]))

    def compare(
        self, expected: list[object], positions: list[int], purpose: tuple, first: int
    ) -> None:
        """A dataset may use a seed without drawing, as with `torch.initial_seed()`. And a
        `__getitems__` may pad its samples to one length. Such a dataset is read the slow way.
        """
        samples = self.read(positions[: len(expected)], purpose, first)
        self.has_differed = samples is None or list(map(_digest, samples)) != expected
        self.left_to_compare -= len(expected)
