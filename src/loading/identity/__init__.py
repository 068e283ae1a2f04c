"""Knows the data by its samples, and not by where it lies.

A run keeps a `record` of which samples it had in which split. There is one way to know the data
again: `compare` asks whether the recorded digests are still the same. What is in doubt is refused.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils.data import Subset, TensorDataset

from ...engine.data import LARGE_SET, Data, Split
from ...utils.metric_names import is_further_training
from ..indexed import IndexedSplit
from ..streams import StreamSplit
from ..tensors import TensorSplit
from .probed import Positions, trained_digests
from .source import MISSING, Match, Origin, Source, from_source, packed, unpacked

Record = Mapping[str, Any]


def origin(data: Data, name: str) -> Origin | None:
    """None for a split that only its own code can read, or that differs from rank to rank."""
    split = data.splits[name]
    if not hasattr(split, "origin"):
        if isinstance(split, IndexedSplit):
            samples: Any = Subset(split.dataset, split.indices)  # type: ignore[arg-type]
        elif isinstance(split, TensorSplit):
            samples = TensorDataset(*split.tensors)
        elif isinstance(split, StreamSplit) and not split.sharded:
            samples = split.stream
        else:
            return None
        from_source(split, Positions(samples, fingerprint=data.fingerprint))
    return vars(split)["origin"]


def record(data: Data) -> Record | None:
    """For each source: what it holds, and the positions of each split that is cut from it."""
    cuts: dict[Source, dict[str, Any]] = {}
    for name in sorted(data.splits.keys() - {"all"}, key=lambda name: (name != "train", name)):
        if (found := origin(data, name)) is not None:
            cuts.setdefault(found.source, {})[name] = found.positions
        elif name == "train":
            return None
    sources = [
        {
            "kind": source.kind,
            "described": source.describe(splits.get("train")),
            "splits": {k: None if v is None else packed(v) for k, v in splits.items()},
        }
        for source, splits in cuts.items()
    ]
    return {"sources": sources}  # the training samples' source is the first


def cut_of(data: Data, name: str) -> int | None:
    """A checksum of the positions that a split takes from its source."""
    found = origin(data, name)
    return (
        None if found is None or found.positions is None else zlib.crc32(found.positions.tobytes())
    )


def positions_of(entry: Record, name: str) -> np.ndarray | None:
    content = entry["splits"][name]
    return None if content is None else unpacked(content)


def counterpart(entry: Record, data: Data) -> Source | None:
    """Today's source in the place of a recorded one."""
    names = [name for name in entry["splits"] if name in data.splits]
    if "train" in entry["splits"] and "train" not in names:
        names = list(data.splits)
    found = origin(data, names[0]) if names else None
    return found.source if found and found.source.kind == entry["kind"] else None


def compare(stored: Record, data: Data) -> list[Match | None]:
    """For each of the run's sources: a `Match` if today's data holds it unchanged, or else None."""
    pairs = [(counterpart(entry, data), entry["described"]) for entry in stored["sources"]]
    return [Match() if source and source.is_same(then) else None for source, then in pairs]


def own_splits(
    stored: Record, data: Data, matches: list[Match | None], for_training: bool
) -> dict[str, Split]:
    """The run's own splits, as far as today's data holds their samples."""
    splits = {}
    for entry, match in zip(stored["sources"], matches, strict=True):
        source = counterpart(entry, data)
        for name in entry["splits"] if match and source else ():
            assert match and source
            today = origin(data, name) if name in data.splits else None
            if name in data.splits and (today is None or today.source is not source):
                continue  # the user has named another dataset for it
            if today and not for_training and "all" not in data.splits and _is_new(today, match):
                continue  # the user has put other files into test/, say
            positions = positions_of(entry, name)
            if positions is None and match.added:
                size = entry["described"]["size"]
                if size > LARGE_SET and match.moved_to is None:  # too many for an array
                    splits[name] = source.cut(range(size), name == "train")  # type: ignore[arg-type]
                    continue
                positions = np.arange(size)
            if positions is not None and match.moved_to is not None:
                positions = match.moved_to[positions]
                # Training keeps a gap for a missing sample, so that the order stays as it was.
                positions = positions if for_training else positions[positions != MISSING]
            cut_today: Any = today and today.positions
            if today and (positions is None or np.array_equal(positions, cut_today)):
                splits[name] = data.splits[name]
            elif positions is not None:
                splits[name] = source.cut(positions, training=name == "train")
    return splits


def _is_new(today: Origin, match: Match) -> bool:
    if today.positions is None or match.moved_to is None:
        return False
    return not np.isin(today.positions, match.moved_to).any()


def shared_with_training(stored: Record) -> list[str]:
    """The held-out datasets in which a probe equals a probe of the training samples."""
    first, *others = stored["sources"]
    key = first["described"].get("key")
    if key is None:
        return []
    known = set(trained_digests(first["described"], positions_of(first, "train")))
    return [
        name
        for entry in others
        for name in entry["splits"]
        if not is_further_training(name)
        if known & set(entry["described"].get("digests", {}).get(key, ()))
    ]
