"""Any `Dataset` is known by position, with some probed samples as its fingerprint.

Every read gets the same seed, so augmentation repeats itself. Each probe is read twice, and a field
that differs even so is left out of every comparison.
"""

import copy
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from ...utils import seeding
from .. import probes
from ..generators import OwnGenerators
from .source import Match, Overlap, Select, Source, few

PROBES, LEAST_PROBES, PROBE_SECONDS = 256, 16, 2.0
STREAM_PROBES = 32  # a stream is probed at its start
SKETCHES = 16
SEARCH_LIMIT, SEARCH_SECONDS = 200_000, 60.0
VERSION = 2  # of what `describe` gives. The first had no number
NEARBY = 1000  # samples on each side of a changed probe, in which it may have moved


@dataclass(frozen=True)
class _Probe:
    digests: dict[str, int]  # by field
    lengths: dict[str, int]  # in bytes; 0 for a label or an index
    sketch: list[float]
    revised: set[str]  # the fields that a record without a version has read in another way
    is_whole: bool  # every part of it could be looked at


def _probe_of(sample: Any, with_sketch: bool = False) -> _Probe:
    fields = probes.fields_of(sample)
    contents = {name: probes.content(value) for name, value in fields.items()}
    return _Probe(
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

    def _read(self, positions: Iterable[int]) -> Iterator[tuple[int, Any]]:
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

    def _probe(self, positions: Iterable[int], seconds: float = np.inf) -> dict[int, _Probe]:
        found: dict[int, _Probe] = {}
        deadline = time.monotonic() + seconds
        for position, sample in self._read(positions):
            found[position] = _probe_of(sample, with_sketch=len(found) < SKETCHES)
            if len(found) >= LEAST_PROBES and time.monotonic() > deadline:
                break
        return found

    def _read_again(self, positions: list[int]) -> dict[int, _Probe]:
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
        second = self._read_again(list(first))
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

    def _upgraded(self, described: Mapping[str, Any]) -> Mapping[str, Any]:
        """An older record, without the fields whose digests have another meaning today."""
        if "version" in described:
            return described
        now = self._read_again(described["positions"]).values()
        revised = set().union(*(probe.revised for probe in now))
        return dict(described) | {
            "version": VERSION,
            "is_whole": not revised,
            "digests": {k: v for k, v in described["digests"].items() if k not in revised},
            "key": None if described["key"] in revised else described["key"],
            "labels": [name for name in described["labels"] if name not in revised],
        }

    def match(self, described: Mapping[str, Any], in_place: bool) -> Match | None:
        described = self._upgraded(described)
        size, positions, digests = described["size"], described["positions"], described["digests"]
        if (size is None) != (self.size is None) or (self.size or 0) < (size or 0):
            return None
        if described["fingerprint"] and described["fingerprint"] != self.fingerprint:
            return None
        now, added = self._read_again(positions), (self.size or 0) - (size or 0)
        changed = [
            position
            for number, position in enumerate(positions)
            if position in now
            if any(now[position].digests.get(k) != column[number] for k, column in digests.items())
        ]
        if added and not (self.select and now and _is_telling(digests.values())):
            return None
        if not changed:
            doubt = "Only its size and its labels could be compared."
            return Match(added=added, doubt="" if described["key"] or in_place else doubt)
        if few(len(changed), len(positions)):
            if self._have_moved(changed, described) or (added and size - 1 in changed):
                return None
            return Match(mended=[f"sample {position}" for position in sorted(changed)], added=added)

        # Other hardware may round differently, and another transform may give other numbers.
        has_same_labels, (old, new) = _same_labels(described, now), _sketches(described, now)
        is_alike = probes.look_alike(old, new) or (in_place and not added and has_same_labels)
        if not is_alike or self._have_moved(changed[:8], described):
            return None
        is_close = len(old) > 0 and np.allclose(old, new, rtol=0, atol=old.std() / 100)
        if is_close and has_same_labels is not False:
            return Match(added=added, doubt="Its values have changed, at least in the last digits.")
        return Match(added=added, is_altered=True)

    def _have_moved(self, changed: list[int], described: Mapping[str, Any]) -> bool:
        """Whether a changed probe is found nearby: then rows have shifted, and none was mended."""
        key, positions = described["key"], described["positions"]
        if key is None:
            return False
        wanted = {described["digests"][key][positions.index(each)]: each for each in changed}
        nearby = {p for each in changed for p in range(max(each - NEARBY, 0), each + NEARBY)}
        near = sorted(p for p in nearby if self.size is None or p < self.size)
        return any(wanted.get(found, p) != p for p, found, _ in self._digests(near, key))

    def _digests(self, positions: Iterable[int], key: str) -> Iterator[tuple[int, int, Any]]:
        """Each position, with the digest of that field and the sample."""
        deadline = time.monotonic() + SEARCH_SECONDS
        self.was_cut_short = False
        for position, sample in self._read(positions):
            yield position, probes.digest(probes.content(probes.fields_of(sample).get(key))), sample
            if time.monotonic() > deadline:
                self.was_cut_short = True
                return

    def search(self, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
        described = self._upgraded(described)
        key, positions = described["key"], described["positions"]
        if key is None:
            return Overlap(doubt="the run's samples are random at each read, or too much alike")
        column, probed = described["digests"][key], trained_digests(described, trained)
        wanted = set(probed)
        has_all = len(probed) == (described["size"] if trained is None else len(trained))
        if not has_all:  # a sample that repeats, such as a blank one, may be in any data
            wanted -= {each for each, times in Counter(column).items() if times > 1}

        found, unsure, last = [], 0, -1
        searched = range(min(self.size or SEARCH_LIMIT, SEARCH_LIMIT))
        for last, each, sample in self._digests(searched, key):
            if each in wanted and _is_recorded(_probe_of(sample), described, trained):
                found.append(last)
            elif each in wanted:
                unsure += 1
        is_through = not self.was_cut_short and max(self.size or 0, last + 2) <= SEARCH_LIMIT
        doubt = "" if is_through else f"only its first {last + 1:,} samples were searched"
        if described["size"] is None:
            doubt = f"only the first {len(positions)} samples of the training stream are known"
        if unsure:
            doubt = f"{unsure:,} samples are like a training sample in a part, and are scored"
        is_similar = not found and self._is_similar(described)
        return Overlap(found, has_all and is_through, doubt, is_similar)

    def _is_similar(self, described: Mapping[str, Any]) -> bool:
        """Normalising by the data's own mean changes every sample when one row is deleted."""
        size = described["size"]
        if not size or not self.size:
            return False
        now = self._read_again(described["positions"])
        if probes.look_alike(*_sketches(described, now)):
            return True
        return size != self.size and abs(size - self.size) <= size / 10


def trained_digests(described: Mapping[str, Any], trained: np.ndarray | None) -> list[int]:
    """Of the probes that are training samples, in the field that tells samples apart."""
    column = np.array(described["digests"][described["key"]])
    if trained is not None:
        column = column[np.isin(described.get("positions", range(len(column))), trained)]
    return column.tolist()


def _is_recorded(probe: _Probe, described: Mapping[str, Any], trained: np.ndarray | None) -> bool:
    """Whether it equals a probed training sample, in every field but the labels."""
    names = [name for name in described["digests"] if name not in described["labels"]]
    rows = np.array([described["digests"][name] for name in names]).T
    if trained is not None:
        rows = rows[np.isin(described["positions"], trained)]
    own = [probe.digests.get(name, 0) for name in names]
    return described["is_whole"] and probe.is_whole and own in rows.tolist()


def _is_telling(columns: Iterable[list[int]]) -> bool:
    return any(len(set(column)) > 1 for column in columns)


def _same_labels(described: Mapping[str, Any], now: Mapping[int, _Probe]) -> bool | None:
    """None if the samples have no labels to go by."""
    columns = {name: described["digests"][name] for name in described["labels"]}
    if not _is_telling(columns.values()):
        return None
    return all(
        now[position].digests.get(name) == column[number]
        for name, column in columns.items()
        for number, position in enumerate(described["positions"])
        if position in now
    )


def _sketches(described: Mapping[str, Any], now: Mapping[int, _Probe]) -> tuple[Any, Any]:
    """The old and the new ones, of the probes that have both."""
    old, positions = described["sketches"], described["positions"]
    both = [n for n in range(len(old)) if positions[n] in now and now[positions[n]].sketch]
    return old[both], np.array([now[positions[n]].sketch for n in both])


def _column(found: Mapping[int, _Probe], positions: Iterable[int], name: str) -> list[int]:
    return [found[each].digests.get(name, 0) if each in found else 0 for each in positions]
