"""The data of a new run, and of a resumed one, which is held to the run's own samples."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...engine.data import Data, Split
from ...loading import identity, stream_checks
from ...loading.identity.source import Match
from ...loading.workers import peek
from ...utils import activity, distributed
from ...utils.errors import Refused, first_few
from ...utils.logging.console import warn
from ...utils.rules import OnResume
from .. import sections
from ..config import Config
from ..sections import CPU
from ..stored_data import Saved, look, matches_of, sizes
from ..training_data import for_training
from .existing_run import Changes, another_experiment, with_rule


def to_start(config: Config) -> tuple[Data, Mapping[str, Any]]:
    """The data, and what a checkpoint remembers of it."""
    data = sections.data(config)
    for_training(config, data)  # its refusals come before any sample is read
    stream_checks.check(data.splits, sections.plan(config, CPU))
    about: dict[str, Any] = {
        "info": _info(data),
        "sizes": sizes(data),
        "fingerprint": data.fingerprint,
    }
    train = data.splits["train"]
    is_large = sections.plan(config, CPU).computes_order(
        train.size or 0, getattr(train, "weights", None)
    )
    if is_large or getattr(train, "order_is_computed", False):
        about["order"] = "keyed permutation"  # a run without this goes on shuffling an array
    record = look(config, lambda: identity.record(data))
    check_ranks_agree(config, data, record)
    for name in identity.shared_with_training(record) if record else ():
        warn(f"The {name} set holds training samples, so its scores will be too good.")
    return data, about | {"samples": record}


def check_ranks_agree(config: Config, data: Data, record: identity.Record | None = None) -> None:
    """A collective. Each rank has built the data itself, and takes its samples by their numbers."""
    if not distributed.connected():
        return
    record = record or look(config, lambda: identity.record(data))
    matches: list[Match | None] = []
    if record and distributed.rank() > 0:
        with activity.slow("comparing the ranks' data"):
            plan = sections.single_process_plan(config, CPU)
            matches = peek(lambda: identity.compare(record, data), plan)
    has_other_samples = not all(matches)
    cuts = {name: identity.cut_of(data, name) for name in data.splits}
    first, *_ = ranks = distributed.all_gather_object((has_other_samples, sizes(data), cuts))
    if differing := [rank for rank, found in enumerate(ranks) if found != first]:
        raise Refused(
            f"Rank {differing[0]} has built other data than rank 0, so their splits would overlap. "
            "If the dataset shuffles or samples itself, give that a fixed seed. If it lists files "
            "or a set, sort them. On several nodes, check that all have the same files."
        )


def _info(data: Data) -> dict[str, Any]:
    def as_list(fact: Any) -> Any:
        if not hasattr(fact, "tolist"):
            raise Refused(
                f"The data's info holds a {type(fact).__name__}, which a checkpoint cannot hold. "
                "Use numbers, text, lists and dicts."
            )
        return fact.tolist()

    return json.loads(json.dumps(dict(data.info), default=as_list))


def to_resume(config: Config, saved: Saved, changes: Changes) -> tuple[Data, Mapping[str, Any]]:
    about, moved = saved["data"], with_rule(changes, OnResume.SAME_DATA)
    data, record = sections.data(config, about), about.get("samples")
    stream_checks.check(data.splits, sections.plan(config, CPU))
    check_ranks_agree(config, data)
    own: dict[str, Split] = {}
    if record:
        own = _own_splits(config, saved, data)
        # A split that the run never had might hold its training samples.
        splits = {**data.splits, **own}
        data = replace(data, splits={k: splits[k] for k in about["sizes"] if k in splits})

    # What has no record is known by its size and the fingerprint alone.
    then = {k: v for k, v in about["sizes"].items() if k not in own and k != "all"}
    now = {k: v for k, v in sizes(data).items() if k not in own and k != "all"}
    if config["trainer"]["overfit"]:  # the first release stored the size of that one batch
        then = now
    same = then == now and (not now or about["fingerprint"] == data.fingerprint)
    if moved and not record and not (same and data.fingerprint):
        raise another_experiment(Path(config["run_dir"]), moved)
    if not same:
        raise _changed(f"its sizes were {then}, and are {now}." if then != now else "its content.")
    return data, about


def _own_splits(config: Config, saved: Saved, data: Data) -> dict[str, Split]:
    about, record = saved["data"], saved["data"]["samples"]
    matches = matches_of(config, saved, record, data)
    for entry, match in zip(record["sources"], matches, strict=True):
        names = ", ".join(entry["splits"])
        if match is None:
            raise _changed(
                f"the samples for {names} are other ones, more, fewer, or in another order."
            )
        if match.is_altered:
            altered = f"the samples for {names} have other values."
            raise _changed(differences(match) if match.mended or match.missing else altered)
    info = _info(data)
    for fact in ("classes", "vocabulary"):
        then, now = about["info"].get(fact), info.get(fact)
        if then != now:
            raise _changed(f"its {fact}, from {str(then)[:200]} to {str(now)[:200]}.")
    for match in matches:
        if match and (difference := differences(match)):
            warn(f"The run goes on with its own samples.\n{difference}")
    return identity.own_splits(record, data, matches, for_training=True)


def _changed(difference: str) -> Refused:
    return Refused(
        f"The data has changed since the run was saved: {difference}\n"
        "Restore it, or start a new run from these weights with init_from=."
    )


def differences(match: Match) -> str:
    parts = []
    if match.mended:
        parts.append(f"Changed ({len(match.mended):,}):{first_few(match.mended, 5)}")
    if match.missing:
        parts.append(f"Missing ({len(match.missing):,}):{first_few(match.missing, 5)}")
    if match.added:
        parts.append(f"New, and left out: {match.added:,} samples.")
    return "\n".join([*parts, match.doubt]).strip()
