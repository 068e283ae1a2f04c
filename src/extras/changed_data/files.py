"""Pairs today's files with the run's: by their bytes, or else by their names and their looks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ...loading.identity.listed import Files, names_in
from ...loading.identity.source import MISSING, Match
from .findings import LEAST_SKETCHES, Overlap, few, look_alike


def match(source: Files, described: Mapping[str, Any], in_place: bool) -> Match | None:
    names, labels = names_in(described["names"]), names_in(described["labels"])
    digests = described["digests"].tolist()
    by_name = {name: position for position, name in enumerate(source.names)}
    moved_to, taken = [MISSING] * len(names), set()

    def pair(old: int, new: int | None) -> None:
        if new is not None and new not in taken and moved_to[old] == MISSING:
            moved_to[old] = new
            taken.add(new)

    # The same name and bytes; then the same bytes, if a file is renamed; then the same name.
    for old, name in enumerate(names):
        if name in by_name and source.digests[by_name[name]] == digests[old]:
            pair(old, by_name[name])
    free = defaultdict(list)
    for new, digest in enumerate(source.digests):
        if new not in taken and source.labels[new]:
            free[digest].append(new)
    for old, digest in enumerate(digests):
        if moved_to[old] == MISSING and free.get(digest):
            pair(old, free[digest].pop(0))
    namesakes = _namesakes(source, names)
    if 2 * len(taken) >= len(names) or _are_copies(source, namesakes, described):
        known = set(digests)  # a file that was overwritten with another one is gone
        for old, new in namesakes.items():
            pair(old, None if source.digests[new] in known else new)
    if 2 * len(taken) < len(names):
        return None

    missing = [name for name, new in zip(names, moved_to, strict=True) if new == MISSING]
    mended = [
        source.names[new]
        for old, new in enumerate(moved_to)
        if new != MISSING
        and (source.digests[new], source.labels[new]) != (digests[old], labels[old])
    ]
    is_altered = not few(len(mended) + len(missing), len(names))
    return Match(np.array(moved_to), mended, missing, len(source.names) - len(taken), is_altered)


def _namesakes(source: Files, names: Sequence[str]) -> dict[int, int]:
    """Old and new positions of the same name. A converted file has another extension."""
    here = {name.rpartition(".")[0]: new for new, name in enumerate(source.names)}
    here |= {name: new for new, name in enumerate(source.names)}
    found = ((old, here.get(n, here.get(n.rpartition(".")[0]))) for old, n in enumerate(names))
    return {old: new for old, new in found if new is not None}


def _are_copies(
    source: Files, namesakes: dict[int, int], described: Mapping[str, Any]
) -> bool | None:
    """Whether files of the same name show the same pictures. None if too few were sketched."""
    numbers = [n for n, old in enumerate(described["sketched"]) if old in namesakes]
    if len(numbers) < LEAST_SKETCHES:
        return None
    new = source.sketches([namesakes[described["sketched"][number]] for number in numbers])
    return look_alike(described["sketches"][numbers], new)


def search(source: Files, described: Mapping[str, Any], trained: np.ndarray | None) -> Overlap:
    assert trained is not None
    wanted, doubt = set(described["digests"][trained].tolist()), ""
    found = {position for position, digest in enumerate(source.digests) if digest in wanted}
    namesakes = _namesakes(source, names_in(described["names"]))
    same_name = {namesakes[old] for old in trained.tolist() if old in namesakes} - found
    if same_name:
        are_copies = _are_copies(
            source, {k: v for k, v in namesakes.items() if v in same_name}, described
        )
        if are_copies:
            found |= same_name
        elif are_copies is None:
            doubt = f"{len(same_name)} files have a training file's name, with other bytes"
    # A file without a label gets a prediction, but counts in no score.
    return Overlap(sorted(position for position in found if source.labels[position]), doubt=doubt)
