"""Which samples an evaluation scores. A training sample must never count as held out."""

from ... import extras
from ...engine.data import Data, Split
from ...utils.errors import Refused
from ...utils.logging.console import warn
from ...utils.metric_names import is_held_out, is_test, is_validation
from ..config import Config
from ..stored_data import CUT_KEYS, Compared, Saved, sizes, with_own_splits
from .run_data import differences

SOURCE_KEYS = ("_target_", "root", "labels", "train")  # of `data`: they say where it comes from


def choose(config: Config, saved: Saved) -> tuple[str, Split, list[str]]:
    """The name to score under, the samples, and the names of the other held-out splits."""
    found = with_own_splits(config, saved)
    data, wish = found.data, config["split"]
    new_sets, names = _new_sets(config, saved, found), _held_out_names(data)
    if found.record:
        # Whatever is new comes first, so that old data is never scored in its place.
        has_run_data = found.matches[0] is not None
        replaced = [
            n for n in names if n in found.record["sources"][0]["splits"].keys() - found.own
        ]
        own = [name for name in names if name in found.own]
        defaults = [*replaced, *own] if has_run_data else ["all"]
        name = _first_present(data, [wish] if wish else [*new_sets, *defaults, *names])
        _say_what_differs(found, name)
    else:
        name = _choose_without_record(config, saved, data, new_sets)

    split = data.splits[name]
    is_as_in_training = config["data"].get(name) and name not in new_sets
    if wish == "all":
        warn("split=all scores every sample, even if the run has trained on it.")
    elif found.record and not (name == "train" or name in found.own or is_as_in_training):
        split = _new_split(config, saved, found, name)
    others = [each for each in data.splits if is_held_out(each) and each != name]
    # New data has no splits of its own: all of it is held out, so it is a test set.
    return "test" if name == "all" and wish is None else name, split, others


def _say_what_differs(found: Compared, name: str) -> None:
    assert found.record is not None
    for entry, match in zip(found.record["sources"], found.matches, strict=True):
        if match and name in entry["splits"] and name in found.own:
            changed = differences(match)
            if match.is_altered and not (match.mended or match.missing):
                changed = f"Their values differ from those in training.\n{changed}".strip()
            if changed:
                warn(f"This is taken for the run's data, so its own {name} split is scored.")
                warn(changed)


def _held_out_names(data: Data) -> list[str]:
    further = [*filter(is_test, data.splits), *filter(is_validation, data.splits)]
    return list(dict.fromkeys(["test", "val", *further]))


def _new_sets(config: Config, saved: Saved, found: Compared) -> list[str]:
    """The validation and test datasets in the config that are not the run's."""
    now, then = config["data"], saved["config"]["data"]
    given = [name for name in _held_out_names(found.data) if now.get(name)]
    recorded = {
        name for entry in (found.record or {}).get("sources", ()) for name in entry["splits"]
    }
    differs = [name for name in given if name in recorded or now[name] != then.get(name)]
    return [name for name in differs if name not in found.own]


def _first_present(data: Data, wishes: list[str]) -> str:
    for name in wishes:
        if name in data.splits and data.splits[name].size != 0:
            return name
    present = [name for name, split in data.splits.items() if split.size != 0]
    raise Refused(
        f"The data has no split {wishes[0]!r}. Set split= to one of {', '.join(present)}."
    )


def _new_split(config: Config, saved: Saved, found: Compared, name: str) -> Split:
    """Samples that are not the run's own may include some that it has trained on."""
    if judge := extras.for_changed_data():
        return judge.without_trained(config, saved, found, name)
    if config["split"] != name or not config["data"].get(name):
        given = name if config["data"].get(name) else "all"
        raise Refused(
            "This is not the run's own data, and may hold its training samples. If it does not, "
            f"set split={given}. The extra `changed_data` can look for them."
        )
    warn("Overlap with the run's training samples is not ruled out.")
    return found.data.splits[name]


def _choose_without_record(config: Config, saved: Saved, data: Data, new_sets: list[str]) -> str:
    """By sizes and fingerprint, for old runs, sharded streams and splits of the user's own."""
    then, now, wish = saved["config"]["data"], config["data"], config["split"]
    old_sizes = saved["data"]["sizes"]
    elsewhere = any(now.get(key) != then.get(key) for key in SOURCE_KEYS)
    resized = any(size != old_sizes.get(name, size) for name, size in sizes(data).items())
    resized = resized and not saved["config"]["trainer"]["overfit"]
    other = data.fingerprint != saved["data"]["fingerprint"] if data.fingerprint else resized
    recut = not data.fingerprint and any(now.get(key) != then.get(key) for key in CUT_KEYS)
    is_cut = "all" in data.splits and not (now.get("val") or now.get("test"))

    if is_cut and wish != "all" and not elsewhere and (other or recut):
        raise Refused(
            "The data has changed since training, so the train/val/test split would change, "
            "and mix in training samples. Restore it, or evaluate the new samples on their own."
        )
    if elsewhere and not (other or data.fingerprint or new_sets or wish):
        raise Refused(
            "This may be the run's data in another place, and the run has no record to tell. If "
            "it is, set split=test or split=val. If it is new data, set split=all."
        )
    if (other or new_sets or (elsewhere and not data.fingerprint)) and wish != "all":
        warn(
            "This is not the data that the run had, and overlap with its training samples is not "
            "ruled out: the run has no record of them."
        )
    defaults = [*new_sets, *(["all"] if elsewhere and other else []), *_held_out_names(data)]
    return _first_present(data, [wish] if wish else defaults)
