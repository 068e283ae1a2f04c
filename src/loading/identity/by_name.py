"""Files are known by name, and by a digest of their bytes if they have been renamed."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...utils import seeding
from .. import probes
from .source import MISSING, Match, Overlap, Select, Source, compressed, few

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
            "sketches": self._sketches(sketched).astype(np.float32),
        }

    def _sketches(self, positions: Sequence[int]) -> np.ndarray:
        return np.array([probes.sketch([self.thumbnail(position)]) for position in positions])

    def match(self, described: Mapping[str, Any], in_place: bool) -> Match | None:
        names, labels = _split(described["names"]), _split(described["labels"])
        digests = described["digests"].tolist()
        by_name = {name: position for position, name in enumerate(self.names)}
        moved_to, taken = [MISSING] * len(names), set()

        def pair(old: int, new: int | None) -> None:
            if new is not None and new not in taken and moved_to[old] == MISSING:
                moved_to[old] = new
                taken.add(new)

        # The same name and bytes; then the same bytes, if a file is renamed; then the same name.
        for old, name in enumerate(names):
            if name in by_name and self.digests[by_name[name]] == digests[old]:
                pair(old, by_name[name])
        free = defaultdict(list)
        for new, digest in enumerate(self.digests):
            if new not in taken and self.labels[new]:
                free[digest].append(new)
        for old, digest in enumerate(digests):
            if moved_to[old] == MISSING and free.get(digest):
                pair(old, free[digest].pop(0))
        namesakes = self._namesakes(names)
        if 2 * len(taken) >= len(names) or self._are_copies(namesakes, described):
            known = set(digests)  # a file that was overwritten with another one is gone
            for old, new in namesakes.items():
                pair(old, None if self.digests[new] in known else new)
        if 2 * len(taken) < len(names):
            return None

        missing = [name for name, new in zip(names, moved_to, strict=True) if new == MISSING]
        mended = [
            self.names[new]
            for old, new in enumerate(moved_to)
            if new != MISSING
            and (self.digests[new], self.labels[new]) != (digests[old], labels[old])
        ]
        is_altered = not few(len(mended) + len(missing), len(names))
        return Match(np.array(moved_to), mended, missing, len(self.names) - len(taken), is_altered)

    def _namesakes(self, names: Sequence[str]) -> dict[int, int]:
        """Old and new positions of the same name. A converted file has another extension."""
        here = {name.rpartition(".")[0]: new for new, name in enumerate(self.names)}
        here |= {name: new for new, name in enumerate(self.names)}
        found = ((old, here.get(n, here.get(n.rpartition(".")[0]))) for old, n in enumerate(names))
        return {old: new for old, new in found if new is not None}

    def _are_copies(self, namesakes: dict[int, int], described: Mapping[str, Any]) -> bool | None:
        """Whether files of the same name show the same pictures. None if too few were sketched."""
        numbers = [n for n, old in enumerate(described["sketched"]) if old in namesakes]
        if len(numbers) < probes.LEAST_SKETCHES:
            return None
        new = self._sketches([namesakes[described["sketched"][number]] for number in numbers])
        return probes.look_alike(described["sketches"][numbers], new)

    def search(self, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
        assert trained is not None
        wanted, doubt = set(described["digests"][trained].tolist()), ""
        found = {position for position, digest in enumerate(self.digests) if digest in wanted}
        namesakes = self._namesakes(_split(described["names"]))
        same_name = {namesakes[old] for old in trained.tolist() if old in namesakes} - found
        if same_name:
            are_copies = self._are_copies(
                {k: v for k, v in namesakes.items() if v in same_name}, described
            )
            if are_copies:
                found |= same_name
            elif are_copies is None:
                doubt = f"{len(same_name)} files have a training file's name, with other bytes"
        # A file without a label gets a prediction, but counts in no score.
        return Overlap(sorted(position for position in found if self.labels[position]), doubt=doubt)


def _joined(texts: Sequence[str]) -> np.ndarray:
    return compressed("\0".join(texts).encode("utf-8", "surrogatepass"))


def _split(content: np.ndarray) -> list[str]:
    return zlib.decompress(content.tobytes()).decode("utf-8", "surrogatepass").split("\0")
