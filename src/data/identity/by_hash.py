"""Rows that are read whole anyway are known by a hash of each, and one of each prompt."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .source import MISSING, Match, Overlap, Select, Source, few


class Hashes(Source):
    kind = "rows"

    def __init__(
        self, rows: np.ndarray, prompts: np.ndarray, names: Sequence[str], select: Select
    ) -> None:
        self.rows, self.prompts, self.names, self.select = rows, prompts, names, select

    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        digests = {"row": self.rows.copy(), "prompt": self.prompts.copy()}
        return {"size": len(self.rows), "digests": digests, "key": "prompt"}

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
        known = described["digests"]["prompt"][slice(None) if trained is None else trained]
        return Overlap(np.flatnonzero(np.isin(self.prompts, known)).tolist())
