"""Rows that are read whole anyway are known by a hash of each, and one of each prompt."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .source import MISSING, Match, Overlap, Select, Source, few


class Hashes(Source):
    kind = "rows"

    def __init__(
        self, digests: Mapping[str, np.ndarray], names: Sequence[str], select: Select
    ) -> None:
        """`digests` are of each `row`, its last `prompt`, and its first one: the `opening`."""
        self.digests, self.rows, self.names, self.select = digests, digests["row"], names, select

    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        digests = {name: column.copy() for name, column in self.digests.items()}
        return {"size": len(self.rows), "digests": digests, "key": "opening"}

    def match(self, described: Mapping[str, Any], in_place: bool) -> Match | None:
        if np.array_equal(described["digests"]["row"], self.rows):
            return Match()
        places: dict[int, deque[int]] = defaultdict(deque)  # a row may be there several times
        for position, row in enumerate(self.rows.tolist()):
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
            mended=[self.names[position] for position in edited],
            missing=[
                f"row {position + 1} of the run's" for position in gone if position not in new
            ],
            added=len(new) - len(edited),
            is_altered=bool(gone),
        )

    def search(self, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
        rows, names = slice(None) if trained is None else trained, ("prompt", "opening")
        known = [described["digests"][name][rows] for name in names]
        is_known = np.isin([self.digests[name] for name in names], known).any(0)
        return Overlap(np.flatnonzero(is_known).tolist())
