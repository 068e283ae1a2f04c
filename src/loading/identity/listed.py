"""Sources that are read whole anyway: files, rows and texts. Their digests cost nothing more."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...utils import seeding
from .. import probes
from .source import Select, Source, compressed

SKETCHES = 128  # to know a resized or converted copy from other images with the same names


class Files(Source):
    kind = "files"

    def __init__(
        self,
        names: Sequence[str],
        labels: Sequence[str],  # "" for none
        digests: np.ndarray,
        thumbnail: Callable[[int], Any],  # None if the file cannot be read
        select: Select,
    ) -> None:
        self.names, self.labels, self.digests = names, labels, digests.tolist()
        self.thumbnail, self.select = thumbnail, select

    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        assert trained is not None
        sketched = seeding.generator("probe").permutation(trained)[:SKETCHES].tolist()
        return {
            "names": _joined(self.names),
            "labels": _joined(self.labels),
            "digests": np.array(self.digests, dtype=np.int64),
            "sketched": sketched,
            "sketches": self.sketches(sketched).astype(np.float32),
        }

    def sketches(self, positions: Sequence[int]) -> np.ndarray:
        return np.array([probes.sketch([self.thumbnail(position)]) for position in positions])

    def is_same(self, described: Mapping[str, Any]) -> bool:
        has_same_labels = names_in(described["labels"]) == list(self.labels)
        return has_same_labels and described["digests"].tolist() == self.digests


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

    def is_same(self, described: Mapping[str, Any]) -> bool:
        return np.array_equal(described["digests"]["row"], self.rows)


class Passages(Source):
    kind = "text"
    COUNT, LENGTH = 256, 128  # the length is in tokens

    def __init__(self, tokens: np.ndarray) -> None:
        self.tokens = tokens

    @classmethod
    def starts(cls, size: int) -> list[int]:
        return np.unique(np.linspace(0, max(size - cls.LENGTH, 0), cls.COUNT).astype(int)).tolist()

    def describe(self, trained: np.ndarray | None) -> dict[str, Any]:
        size = len(self.tokens)
        passages = [self.tokens[start : start + self.LENGTH] for start in self.starts(size)]
        return {"size": size, "passages": np.array(passages)}

    def is_same(self, described: Mapping[str, Any]) -> bool:
        now = self.describe(None)
        return all(np.array_equal(now[name], described[name]) for name in now)


def _joined(texts: Sequence[str]) -> np.ndarray:
    return compressed("\0".join(texts).encode("utf-8", "surrogatepass"))


def names_in(content: np.ndarray) -> list[str]:
    return zlib.decompress(content.tobytes()).decode("utf-8", "surrogatepass").split("\0")
