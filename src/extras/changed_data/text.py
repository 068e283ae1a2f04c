"""Looks for the recorded passages of a text, wherever they have moved."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...loading.identity.listed import Passages
from ...loading.identity.source import Match
from .findings import Overlap, few

SLACK = 16  # so many tokens may be added or deleted, as when typing errors are mended
SEARCH_LIMIT = 2**27  # tokens


def match(source: Passages, described: Mapping[str, Any], in_place: bool) -> Match | None:
    size, passages = described["size"], described["passages"]
    if size == 0 or abs(len(source.tokens) - size) > SLACK:
        return None
    length = passages.shape[1]

    def is_near(start: int, passage: np.ndarray) -> bool:
        window = source.tokens[max(start - 2 * SLACK, 0) : start + length + 2 * SLACK]
        return passage.tobytes() in window.tobytes()

    starts = Passages.starts(size)
    changed = [s for s, each in zip(starts, passages, strict=True) if not is_near(s, each)]
    # Passages of a short text overlap, so one typing error is in many of them.
    stretches = {start // length for start in changed}
    if len(changed) == len(starts) or not few(
        len(stretches) - 1, min(size // length, Passages.COUNT)
    ):
        return None
    mended = [f"the text after character {length * each}" for each in sorted(stretches)]
    return Match(mended=mended or ["the text's length"] * (len(source.tokens) != size))


def search(source: Passages, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
    passages, text = described["passages"], source.tokens[:SEARCH_LIMIT].tobytes()
    found = [place for passage in passages if (place := text.find(passage.tobytes())) >= 0]
    # Two texts may share a licence or a heading.
    if len(found) > len(passages) // 50:
        return Overlap(found, is_complete=False)
    if found:
        return Overlap(doubt=f"{len(found)} of {len(passages)} probed passages are in it")
    is_through = len(source.tokens) <= SEARCH_LIMIT
    return Overlap(doubt="" if is_through else "only its start was searched")
