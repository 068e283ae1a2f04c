"""A text is known by some passages of it, which can be found again wherever they have moved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .source import Match, Overlap, Source, few

PASSAGES, LENGTH = 256, 128  # in tokens
SLACK = 16  # so many tokens may be added or deleted, as when typing errors are mended
SEARCH_LIMIT = 2**27  # tokens


def _starts(size: int) -> list[int]:
    return np.unique(np.linspace(0, max(size - LENGTH, 0), PASSAGES).astype(int)).tolist()


class Passages(Source):
    kind = "text"

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = tokens

    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        passages = [self.tokens[start : start + LENGTH] for start in _starts(len(self.tokens))]
        return {"size": len(self.tokens), "passages": np.array(passages)}

    def match(self, described: Mapping[str, Any], in_place: bool) -> Match | None:
        size, passages = described["size"], described["passages"]
        if size == 0 or abs(len(self.tokens) - size) > SLACK:
            return None
        length = passages.shape[1]

        def is_near(start: int, passage: np.ndarray) -> bool:
            window = self.tokens[max(start - 2 * SLACK, 0) : start + length + 2 * SLACK]
            return passage.tobytes() in window.tobytes()

        starts = _starts(size)
        changed = [s for s, each in zip(starts, passages, strict=True) if not is_near(s, each)]
        # Passages of a short text overlap, so one typing error is in many of them.
        stretches = {start // length for start in changed}
        if len(changed) == len(starts) or not few(
            len(stretches) - 1, min(size // length, PASSAGES)
        ):
            return None
        mended = [f"the text after character {length * each}" for each in sorted(stretches)]
        return Match(mended=mended or ["the text's length"] * (len(self.tokens) != size))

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
