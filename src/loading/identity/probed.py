"""A `Dataset` may be too slow to read whole. So it is known by the digests of some samples.

Every read gets the same seed, so augmentation repeats itself. Each probe is read twice, and a field
that differs even so is left out of every comparison.
"""

import copy
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ...utils import seeding
from .. import probes
from ..generators import OwnGenerators
from .source import Select, Source

PROBES, LEAST_PROBES, PROBE_SECONDS = 256, 16, 2.0
STREAM_PROBES = 32  # a stream is probed at its start
SKETCHES = 16
VERSION = 2  # of what `describe` gives. The first had no number


@dataclass(frozen=True)
class Probe:
    digests: dict[str, int]  # by field
    lengths: dict[str, int]  # in bytes; 0 for a label or an index
    sketch: list[float]
    revised: set[str]  # the fields that a record without a version has read in another way
    is_whole: bool  # every part of it could be looked at


def probe_of(sample: Any, with_sketch: bool = False) -> Probe:
    fields = probes.fields_of(sample)
    contents = {name: probes.content(value) for name, value in fields.items()}
    return Probe(
        digests={name: probes.digest(data) for name, data in contents.items()},
        lengths={k: 0 if probes.is_label(fields[k]) else len(contents[k]) for k in fields},
        sketch=probes.sketch(sample) if with_sketch else [],
        revised={name for name, data in contents.items() if probes.REVISED in data},
        is_whole=not any(probes.UNSEEN in data for data in contents.values()),
    )


class Positions(Source):
    kind = "dataset"

    def __init__(self, samples: Any, select: Select | None = None, fingerprint: str = "") -> None:
        self.samples, self.select, self.fingerprint = samples, select, fingerprint
        self.size = None if isinstance(samples, IterableDataset) else len(samples)

    def read(self, positions: Iterable[int]) -> Iterator[tuple[int, Any]]:
        """Passes over samples that are None or unreadable. A stream is read from its start."""
        seeding.seed_all("probe")
        stream = iter(copy.copy(self.samples)) if self.size is None else None
        generators = OwnGenerators(self.samples if stream is None else None)
        generators.search()
        for position in positions:
            seeding.seed_all("probe")
            generators.seed("probe")
            try:
                sample = self.samples[int(position)] if stream is None else next(stream)
            except Exception:
                if stream is not None:
                    return
                continue
            if sample is not None:
                yield int(position), sample

    def _probe(self, positions: Iterable[int], seconds: float = np.inf) -> dict[int, Probe]:
        found: dict[int, Probe] = {}
        deadline = time.monotonic() + seconds
        for position, sample in self.read(positions):
            found[position] = probe_of(sample, with_sketch=len(found) < SKETCHES)
            if len(found) >= LEAST_PROBES and time.monotonic() > deadline:
                break
        return found

    def read_again(self, positions: list[int]) -> dict[int, Probe]:
        if self.size is None:
            return self._probe(range(max(positions, default=-1) + 1))
        return self._probe(position for position in positions if position < self.size)

    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        if self.size is None:
            wanted = list(range(STREAM_PROBES))
        else:
            # The last sample shows whether rows were only added at the end.
            drawn = seeding.generator("probe").randint(max(self.size, 1), size=4 * PROBES)
            if self.size <= 4 * PROBES:
                drawn = seeding.generator("probe").permutation(self.size)
            wanted = list(dict.fromkeys([self.size - 1, 0, *drawn.tolist()]))[
                : min(PROBES, self.size)
            ]
        first = self._probe(wanted, PROBE_SECONDS / 2)
        second = self.read_again(list(first))
        names = dict.fromkeys(name for probe in first.values() for name in probe.digests)
        digests = {name: _column(first, first, name) for name in names}
        steady = {k: v for k, v in digests.items() if v == _column(second, first, k)}

        # To search by, the largest field that tells samples apart.
        lengths = {k: max(probe.lengths.get(k, 0) for probe in first.values()) for k in steady}
        telling = [k for k, v in steady.items() if lengths[k] and len(set(v)) > 0.9 * len(v)]
        return {
            "version": VERSION,
            "is_whole": steady == digests and all(probe.is_whole for probe in first.values()),
            "size": self.size,
            "fingerprint": self.fingerprint,
            "positions": list(first),
            "digests": steady,
            "key": max(telling, key=lengths.__getitem__, default=None),
            "labels": [name for name in steady if not lengths[name]],
            "sketches": np.array([probe.sketch for probe in first.values() if probe.sketch]),
        }

    def is_same(self, described: Mapping[str, Any]) -> bool:
        described = self.upgraded(described)
        if described["size"] != self.size or described["fingerprint"] not in ("", self.fingerprint):
            return False
        now = self.read_again(described["positions"])
        return all(
            now[position].digests.get(name) == column[number]
            for name, column in described["digests"].items()
            for number, position in enumerate(described["positions"])
            if position in now  # a sample that cannot be read just now is no other sample
        )

    def upgraded(self, described: Mapping[str, Any]) -> Mapping[str, Any]:
        """An older record, without the fields whose digests have another meaning today."""
        if "version" in described:
            return described
        now = self.read_again(described["positions"]).values()
        revised = set().union(*(probe.revised for probe in now))
        return dict(described) | {
            "version": VERSION,
            "is_whole": not revised,
            "digests": {k: v for k, v in described["digests"].items() if k not in revised},
            "key": None if described["key"] in revised else described["key"],
            "labels": [name for name in described["labels"] if name not in revised],
        }


def trained_digests(described: Mapping[str, Any], trained: np.ndarray | None) -> list[int]:
    """Of the probes that are training samples, in the field that tells samples apart."""
    column = np.array(described["digests"][described["key"]])
    if trained is not None:
        column = column[np.isin(described.get("positions", range(len(column))), trained)]
    return column.tolist()


def _column(found: Mapping[int, Probe], positions: Iterable[int], name: str) -> list[int]:
    return [found[each].digests.get(name, 0) if each in found else 0 for each in positions]
