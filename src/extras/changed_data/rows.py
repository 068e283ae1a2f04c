"""Pairs today's rows with the run's by their hashes, and finds the prompts that were trained on."""

from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...loading.identity.listed import Hashes
from ...loading.identity.source import MISSING, Match
from .findings import Overlap, few


def match(source: Hashes, described: Mapping[str, Any], in_place: bool) -> Match | None:
    if np.array_equal(described["digests"]["row"], source.rows):
        return Match()
    places: dict[int, deque[int]] = defaultdict(deque)  # a row may be there several times
    for position, row in enumerate(source.rows.tolist()):
        places[row].append(position)
    old = described["digests"]["row"].tolist()
    moved_to = np.array([places[row].popleft() if places[row] else MISSING for row in old])
    gone = np.flatnonzero(moved_to == MISSING).tolist()
    if not few(len(gone), len(old)):
        return None
    new = {position for left in places.values() for position in left}
    edited = [position for position in gone if position in new]
    moved_to[edited] = edited
    return Match(
        moved_to,
        mended=[source.names[position] for position in edited],
        missing=[f"row {position + 1} of the run's" for position in gone if position not in new],
        added=len(new) - len(edited),
        is_altered=bool(gone),
    )


def search(source: Hashes, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
    rows, names = slice(None) if trained is None else trained, ("prompt", "opening")
    known = [described["digests"][name][rows] for name in names]
    is_known = np.isin([source.digests[name] for name in names], known).any(0)
    return Overlap(np.flatnonzero(is_known).tolist())
