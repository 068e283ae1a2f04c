"""A source is the samples that one or more splits are cut from: a folder, or a `Dataset`."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...engine.data import Split

MISSING = -1  # in place of a position
Select = Callable[[np.ndarray, bool], Split]  # from positions, and whether they are for training


@dataclass(frozen=True)
class Match:
    """A source holds the run's samples, or most of them."""

    moved_to: np.ndarray | None = None  # each one's position now; None if it has not changed
    mended: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)
    added: int = 0
    is_altered: bool = False  # too many are mended or missing for it to be the same data
    doubt: str = ""  # why it may be other data after all


class Source(ABC):
    kind: str
    select: Select | None = None  # None if no other split can be cut from it

    @abstractmethod
    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        """For the run's record. `trained` has the training samples' positions, if not all."""

    @abstractmethod
    def is_same(self, described: Mapping[str, Any]) -> bool:
        """Whether the recorded samples are still the same, and in the same places."""

    def cut(self, positions: np.ndarray, training: bool = False) -> Split:
        assert self.select is not None
        return from_source(self.select(positions, training), self, positions)


@dataclass(frozen=True)
class Origin:
    source: Source
    positions: np.ndarray | None  # None: all of them, in order


def from_source(split: Split, source: Source, positions: np.ndarray | None = None) -> Split:
    split.origin = Origin(source, positions)  # type: ignore[attr-defined]
    return split


def compressed(content: bytes) -> np.ndarray:
    return np.frombuffer(zlib.compress(content, 1), np.uint8)


def packed(positions: np.ndarray) -> np.ndarray:
    """Positions mostly rise in small steps, which take a few bits each."""
    return compressed(np.diff(positions, prepend=0).astype("<i8").tobytes())


def unpacked(content: np.ndarray) -> np.ndarray:
    return np.frombuffer(zlib.decompress(content.tobytes()), "<i8").cumsum()
