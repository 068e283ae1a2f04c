"""Judges a changed `Dataset` by its probed samples."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from ...loading import probes
from ...loading.identity.probed import Positions, Probe, probe_of, trained_digests
from ...loading.identity.source import Match
from .findings import Overlap, few, look_alike

SEARCH_LIMIT, SEARCH_SECONDS = 200_000, 60.0
NEARBY = 1000  # samples on each side of a changed probe, in which it may have moved


def match(source: Positions, described: Mapping[str, Any], in_place: bool) -> Match | None:
    described = source.upgraded(described)
    size, positions, digests = described["size"], described["positions"], described["digests"]
    if (size is None) != (source.size is None) or (source.size or 0) < (size or 0):
        return None
    if described["fingerprint"] and described["fingerprint"] != source.fingerprint:
        return None
    now, added = source.read_again(positions), (source.size or 0) - (size or 0)
    changed = [
        position
        for number, position in enumerate(positions)
        if position in now
        if any(now[position].digests.get(k) != column[number] for k, column in digests.items())
    ]
    if added and not (source.select and now and _is_telling(digests.values())):
        return None
    if not changed:
        doubt = "Only its size and its labels could be compared."
        return Match(added=added, doubt="" if described["key"] or in_place else doubt)
    if few(len(changed), len(positions)):
        if _have_moved(source, changed, described) or (added and size - 1 in changed):
            return None
        return Match(mended=[f"sample {position}" for position in sorted(changed)], added=added)

    # Other hardware may round differently, and another transform may give other numbers.
    has_same_labels, (old, new) = _same_labels(described, now), _sketches(described, now)
    is_alike = look_alike(old, new) or (in_place and not added and has_same_labels)
    if not is_alike or _have_moved(source, changed[:8], described):
        return None
    is_close = len(old) > 0 and np.allclose(old, new, rtol=0, atol=old.std() / 100)
    if is_close and has_same_labels is not False:
        return Match(added=added, doubt="Its values have changed, at least in the last digits.")
    return Match(added=added, is_altered=True)


def _have_moved(source: Positions, changed: list[int], described: Mapping[str, Any]) -> bool:
    """Whether a changed probe is found nearby: then rows have shifted, and none was mended."""
    key, positions = described["key"], described["positions"]
    if key is None:
        return False
    wanted = {described["digests"][key][positions.index(each)]: each for each in changed}
    nearby = {p for each in changed for p in range(max(each - NEARBY, 0), each + NEARBY)}
    near = sorted(p for p in nearby if source.size is None or p < source.size)
    return any(wanted.get(found, p) != p for p, found, _ in _digests(source, near, key))


def _digests(
    source: Positions, positions: Iterable[int], key: str
) -> Iterator[tuple[int, int, Any]]:
    """Each position, with the digest of that field and the sample."""
    deadline = time.monotonic() + SEARCH_SECONDS
    for position, sample in source.read(positions):
        yield position, probes.digest(probes.content(probes.fields_of(sample).get(key))), sample
        if time.monotonic() > deadline:
            return


def search(source: Positions, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
    described = source.upgraded(described)
    key, positions = described["key"], described["positions"]
    if key is None:
        return Overlap(doubt="the run's samples are random at each read, or too much alike")
    column, probed = described["digests"][key], trained_digests(described, trained)
    wanted = set(probed)
    has_all = len(probed) == (described["size"] if trained is None else len(trained))
    if not has_all:  # a sample that repeats, such as a blank one, may be in any data
        wanted -= {each for each, times in Counter(column).items() if times > 1}

    found, unsure, last, deadline = [], 0, -1, time.monotonic() + SEARCH_SECONDS
    searched = range(min(source.size or SEARCH_LIMIT, SEARCH_LIMIT))
    for last, each, sample in _digests(source, searched, key):
        if each in wanted and _is_recorded(probe_of(sample), described, trained):
            found.append(last)
        elif each in wanted:
            unsure += 1
    is_through = time.monotonic() < deadline and max(source.size or 0, last + 2) <= SEARCH_LIMIT
    doubt = "" if is_through else f"only its first {last + 1:,} samples were searched"
    if described["size"] is None:
        doubt = f"only the first {len(positions)} samples of the training stream are known"
    if unsure:
        doubt = f"{unsure:,} samples are like a training sample in a part, and are scored"
    is_similar = not found and _is_similar(source, described)
    return Overlap(found, has_all and is_through, doubt, is_similar)


def _is_similar(source: Positions, described: Mapping[str, Any]) -> bool:
    """Normalising by the data's own mean changes every sample when one row is deleted."""
    size = described["size"]
    if not size or not source.size:
        return False
    now = source.read_again(described["positions"])
    if look_alike(*_sketches(described, now)):
        return True
    return size != source.size and abs(size - source.size) <= size / 10


def _is_recorded(probe: Probe, described: Mapping[str, Any], trained: np.ndarray | None) -> bool:
    """Whether it equals a probed training sample, in every field but the labels."""
    names = [name for name in described["digests"] if name not in described["labels"]]
    rows = np.array([described["digests"][name] for name in names]).T
    if trained is not None:
        rows = rows[np.isin(described["positions"], trained)]
    own = [probe.digests.get(name, 0) for name in names]
    return described["is_whole"] and probe.is_whole and own in rows.tolist()


def _is_telling(columns: Iterable[list[int]]) -> bool:
    return any(len(set(column)) > 1 for column in columns)


def _same_labels(described: Mapping[str, Any], now: Mapping[int, Probe]) -> bool | None:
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


def _sketches(described: Mapping[str, Any], now: Mapping[int, Probe]) -> tuple[Any, Any]:
    """The old and the new ones, of the probes that have both."""
    old, positions = described["sketches"], described["positions"]
    both = [n for n in range(len(old)) if positions[n] in now and now[positions[n]].sketch]
    return old[both], np.array([now[positions[n]].sketch for n in both])
