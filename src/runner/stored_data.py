"""Builds the data for a stored run's checkpoint, with the splits that the run itself had."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from .. import extras
from ..engine.data import Data
from ..loading import identity
from ..loading.identity.source import Match
from ..loading.workers import peek
from ..utils import distributed
from ..utils.errors import Refused
from ..utils.logging.console import muted, say
from . import sections
from .config import PLAN_KEYS, Config, trust
from .config.upgrading import upgraded

T = TypeVar("T")
Saved = Mapping[str, Any]  # a checkpoint
Matches = list[Match | None]  # for each source in a run's record
CUT_KEYS = ("val_fraction", "test_fraction", "folds", "fold")


def look(config: Config, function: Callable[[], T]) -> T:
    """Reads samples on rank 0, in a way that leaves no trace, and tells all ranks the result."""
    plan = sections.single_process_plan(config, sections.CPU)
    if distributed.groups.alone:
        return peek(function, plan)
    return distributed.on_rank_zero("looking at the data", lambda: peek(function, plan))


def matches_of(config: Config, saved: Saved, record: identity.Record, data: Data) -> Matches:
    """If the data has changed, an extra may still find the run's samples in it."""
    matches = look(config, lambda: identity.compare(record, data))
    if not all(matches) and (judge := extras.for_changed_data()):
        return look(config, lambda: judge.compare(record, data, judge.in_place(config, saved)))
    then = saved["config"]["data"]
    if any(config["data"].get(key) != then[key] for key in then.keys() - {*PLAN_KEYS}):
        for place, entry in enumerate(record["sources"]):
            if matches[place] and entry["described"].get("key", "") is None:  # it is all random
                matches[place] = Match(doubt="Only its size and its labels could be compared.")
    return matches


def sizes(data: Data) -> dict[str, int | None]:
    return {name: split.size for name, split in data.splits.items()}


@dataclass(frozen=True)
class Compared:
    data: Data  # with the run's own splits, wherever it holds their samples
    own: set[str]  # their names
    record: identity.Record | None = None
    matches: list[Match | None] = field(default_factory=list)


def with_own_splits(config: Config, saved: Saved) -> Compared:
    about, stored = saved["data"], saved["config"]["data"]
    data = sections.data(config, about, evaluating=True)
    is_same = bool(data.fingerprint) and data.fingerprint == about["fingerprint"]
    cut = {key: stored[key] for key in CUT_KEYS if key in stored and key in config["data"]}
    if is_same and any(config["data"][key] != value for key, value in cut.items()):
        say("This is the run's data, so it is cut as in the run.")
        with muted():
            data = sections.data(config | {"data": config["data"] | cut}, about, evaluating=True)
    _check_fit(about["info"], data.info, shapes_vary=bool(config["data"].get("collate")))

    record = about.get("samples") or _record_of_old_run(config, saved)
    if not record:
        return Compared(data, own=set())
    matches = matches_of(config, saved, record, data)
    own = identity.own_splits(record, data, matches, for_training=False)
    return Compared(replace(data, splits={**data.splits, **own}), set(own), record, matches)


def _record_of_old_run(config: Config, saved: Saved) -> identity.Record | None:
    """The first release kept no record. One can be made, if the run's data is still in place."""
    about, stored, now = saved["data"], upgraded(saved["config"]), config["data"]
    then = stored["data"]
    if "samples" in about or all(now.get(k) == then.get(k) for k in {*then, *now} - {*PLAN_KEYS}):
        return None

    def make() -> identity.Record | None:
        with suppress(Exception), muted():
            if not config["trust"]:  # today's data section may not be this one
                trust.check({"data": then}, Path(config.get("ckpt") or config["run_dir"]))
            data = sections.data(stored | {"data": then | {"num_workers": 0}}, about)
            if (sizes(data), data.fingerprint) == (about["sizes"], about["fingerprint"]):
                return identity.record(data)
        return None

    return look(config, make)


def _check_fit(trained: Mapping[str, Any], given: Mapping[str, Any], shapes_vary: bool) -> None:
    shape = [] if shapes_vary else ["input_shape"]  # it is only the first sample's
    for fact in (*shape, "classes", "vocabulary", "tokenizer_hash"):
        if fact in trained and fact in given and _listed(trained[fact]) != _listed(given[fact]):
            raise Refused(
                f"This data does not fit the checkpoint: its {fact} is {str(given[fact])[:200]}, "
                f"and the model was trained on {str(trained[fact])[:200]}."
            )


def _listed(fact: Any) -> list[Any]:
    return [fact] if isinstance(fact, int) else list(fact)
