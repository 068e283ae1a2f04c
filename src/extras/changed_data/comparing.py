"""How changed data relates to a run's record, and which of its samples were trained on."""

import os
from collections.abc import Container, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...engine.data import Data, Split
from ...loading.identity import Record, counterpart, origin, positions_of
from ...loading.identity.source import MISSING, Match, Source
from ...runner.config import Config
from ...runner.stored_data import Compared, Saved, look
from ...utils.errors import Refused
from ...utils.logging.console import warn
from ...utils.trees import flatten
from . import datasets, files, rows, text
from .findings import Overlap

KINDS: dict[str, Any] = {"dataset": datasets, "files": files, "rows": rows, "text": text}


def compare(stored: Record, data: Data, in_place: Container[str] = ()) -> list[Match | None]:
    """For each of the run's sources: how today's data holds it, or None if it does not.

    `in_place` names the splits whose dataset is read from the same paths as in the run.
    """
    matches = []
    for entry in stored["sources"]:
        source, name = counterpart(entry, data), next(iter(entry["splits"]))
        matches.append(match_of(source, entry["described"], name in in_place) if source else None)
    return matches


def match_of(source: Source, described: Mapping[str, Any], in_place: bool) -> Match | None:
    return KINDS[source.kind].match(source, described, in_place)


def in_place(config: Config, saved: Saved, of: str | None = None) -> set[str]:
    """The datasets that are read from the paths of the run's dataset `of`, or else their own."""

    def paths(section: Any) -> list[str]:
        values = flatten(section).values() if isinstance(section, dict) else ()
        return sorted(each for each in values if isinstance(each, str) and os.path.lexists(each))

    now, then = config["data"], saved["config"]["data"]
    return {
        name for name in now if paths(now[name]) and paths(now[name]) == paths(then.get(of or name))
    }


def without_trained(config: Config, saved: Saved, found: Compared, name: str) -> Split:
    data, record = found.data, found.record
    assert record is not None
    key = name if config["data"].get(name) else "train"
    is_in_place = key in in_place(config, saved, of="train")
    overlap = look(config, lambda: overlap_of(record, data, name, found.matches, is_in_place))
    if overlap.is_similar and is_in_place:
        raise Refused(
            "The data has changed since training, and may be the training data in another form. "
            "Restore it. If it is all new, set split=all."
        )
    if not overlap.positions:
        if overlap.is_similar or is_in_place:
            warn(
                "No training sample was found in this data, so it is scored as new. If it is the "
                "training data in another form, the scores are too good."
            )
        elif overlap.doubt:
            warn(f"Overlap with the run's training samples is not ruled out: {overlap.doubt}.")
        return data.splits[name]
    rest = _without(data, name, overlap.positions) if overlap.is_complete else None
    if rest is None:
        raise Refused(
            "This data holds samples that the run has trained on, and no others that can be told "
            "from them, so its score would be too good. Evaluate the run's own data, new "
            "samples alone, or split=val. To score every sample anyway, set split=all."
        )
    warn(f"{len(overlap.positions):,} samples are left out, because the run has trained on them.")
    if overlap.doubt:
        warn(f"Further overlap is not ruled out: {overlap.doubt}.")
    return rest


def overlap_of(
    stored: Record, data: Data, name: str, matches: list[Match | None], in_place: bool
) -> Overlap:
    """The run's training samples in a split that is not the run's own."""
    entry, found = stored["sources"][0], origin(data, name)
    if found is None or found.source.kind != entry["kind"]:
        return Overlap(doubt="this kind of data cannot be compared with the run's")
    trained = positions_of(entry, "train")
    if found.source is counterpart(entry, data):
        match = matches[0]
    else:
        match = match_of(found.source, entry["described"], in_place)
    if match and found.source.select:  # the same samples, cut in another way or under another key
        known = np.arange(entry["described"]["size"]) if trained is None else trained
        result = Overlap((known if match.moved_to is None else match.moved_to[known]).tolist())
    else:
        result = KINDS[found.source.kind].search(found.source, entry["described"], trained)
    if found.positions is not None and result.is_complete:
        return replace(result, positions=np.intersect1d(result.positions, found.positions).tolist())
    return result


def _without(data: Data, name: str, positions: list[int]) -> Split | None:
    """A split without these samples of its source. None if it cannot be cut, or none is left."""
    found, size = origin(data, name), data.splits[name].size
    if found is None or found.source.select is None or size is None:
        return None
    own = np.arange(size) if found.positions is None else found.positions
    left_out = np.isin(own, positions)
    # With gaps, so that each prediction keeps its index.
    return None if left_out.all() else found.source.cut(np.where(left_out, MISSING, own))
