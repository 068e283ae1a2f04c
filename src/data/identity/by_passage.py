"""A text is known by some passages of it, which can be found again wherever they have moved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .source import Match, Overlap, Source, few

PASSAGES, LENGTH = 256, 128  # in tokens
SEARCH_LIMIT = 2**27  # tokens


class Passages(Source):
    kind = "text"

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = tokens

    def _passages(self) -> tuple[np.ndarray, np.ndarray]:
        length = min(LENGTH, len(self.tokens))
        starts = np.unique(np.linspace(0, len(self.tokens) - length, PASSAGES).astype(int))
        return starts, np.array([self.tokens[start : start + length] for start in starts])

    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        return {"size": len(self.tokens), "passages": self._passages()[1]}

    def match(self, described: Mapping[str, Any]) -> Match | None:
        if len(self.tokens) != described["size"]:
            return None
        starts, passages = self._passages()
        differs = passages != described["passages"]
        changed = np.unique((starts[:, None] + np.arange(differs.shape[1]))[differs])
        if not few(len(changed), min(len(self.tokens), differs.size) // 10):
            return None
        return Match(mended=[f"character {place}" for place in changed])

    def search(self, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
        passages, text = described["passages"], self.tokens[:SEARCH_LIMIT].tobytes()
        found = [place for passage in passages if (place := text.find(passage.tobytes())) >= 0]
        # Two texts may share a licence or a heading.
        if len(found) > len(passages) // 50:
            return Overlap(found, is_complete=False)
        if found:
            return Overlap(doubt=f"{len(found)} of {len(passages)} probed passages are in it")
        is_through = len(self.tokens) <= SEARCH_LIMIT
        return Overlap(doubt="" if is_through else "only its start was searched")
