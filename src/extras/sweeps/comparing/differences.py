"""How two runs differ: in their config, code, environment and data, and in what they logged."""

import difflib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ....kept_code import Archive
from ....runner.config import shown
from ....utils import metrics_file
from .runs import Stored

MOST_LINES = 200  # of a patch
NOTHING_SHARED = ["no step was logged by both"]
OF_A_LAUNCH = ("ranks", "threads", "processor", "host")


def report(one: Stored, other: Stored) -> str:
    hashes = [run.summary.get("weights_hash") or "no hash" for run in (one, other)]
    are_same = hashes[0] == hashes[1] != "no hash"
    parts = {
        "Config": _changes(one.settings, other.settings, apart_from="run_dir"),
        "Code": _code(one, other),
        "Environment": environment(one, other),
        "Data": data(one, other),
        "Metrics": where_metrics_part(one, other),
        "Weights": [] if are_same else [" -> ".join(hashes)],
    }
    return "\n\n".join([f"{one.name} -> {other.name}", *map(section, parts, parts.values())])


def section(title: str, lines: list[str]) -> str:
    return "\n  ".join([f"{title}:", *lines]) if lines else f"{title}: the same"


def _changes(old: Mapping[str, Any], new: Mapping[str, Any], apart_from: str = "") -> list[str]:
    def text(values: Mapping[str, Any], key: str) -> str:
        return shown(values[key]) if key in values else "(none)"

    keys = [key for key in {**old, **new} if key != apart_from and old.get(key) != new.get(key)]
    return [f"{key}: {text(old, key)} -> {text(new, key)}" for key in keys]


def environment(one: Stored, other: Stored) -> list[str]:
    def facts(run: Stored) -> dict[str, str]:
        """A run that was resumed may have had several of each."""
        found: dict[str, dict[str, None]] = {}
        for launch in run.launches:
            own = launch["versions"] | {key: launch.get(key, "not recorded") for key in OF_A_LAUNCH}
            if all("requirements" in each for each in (*one.launches, *other.launches)):
                packages = (re.split("==| @ ", line, maxsplit=1) for line in launch["requirements"])
                own = dict(packages) | own
            for key, value in own.items():
                found.setdefault(key, {})[str(value)] = None
        return {key: ", then ".join(values) for key, values in found.items()}

    return _changes(facts(one), facts(other))


def data(one: Stored, other: Stored) -> list[str]:
    if one.data is None or other.data is None:
        return ["not known without checkpoints/last.pt"]
    return _changes(one.data, other.data)


def _code(one: Stored, other: Stored) -> list[str]:
    """Of each run's last launch."""
    if not (one.launches and other.launches):
        return ["not recorded"]
    first, second = one.launches[-1], other.launches[-1]
    lines = _changes({"commit": first["commit"]}, {"commit": second["commit"]})
    archives = one.archive(first), other.archive(second)
    if archives[0] is None or archives[1] is None:
        return [*lines, "The files cannot be compared, since a run has not kept them."]
    old, new = Archive(archives[0]).files, Archive(archives[1]).files
    changed = [name for name in sorted(old | new) if old.get(name) != new.get(name)]
    patch = [line for name in changed for line in _patch(name, old.get(name), new.get(name))]
    if patch[MOST_LINES:]:
        patch[MOST_LINES:] = [f"... and more, in {len(changed)} files in all:", *changed]
    return lines + patch


def _patch(name: str, *versions: bytes | None) -> Iterator[str]:
    old, new = ((content or b"").decode(errors="replace").splitlines() for content in versions)
    return difflib.unified_diff(old, new, name, name, n=2, lineterm="")


def where_metrics_part(one: Stored, other: Stored, until: float = math.inf) -> list[str]:
    """Nothing, if all values that both have logged at the same step are the same."""
    theirs = {line["step"]: line for line in metrics_file.read(other.folder.metrics)}
    agreed = None
    for line in metrics_file.read(one.folder.metrics):
        step, match = line["step"], theirs.get(line["step"], {})
        shared = [name for name in line if name in match and name != "step" and step <= until]
        if changes := _changes({k: line[k] for k in shared}, {k: match[k] for k in shared}):
            before = f"Step {agreed} is still the same." if agreed else "It is the first logged."
            return [f"The first step that differs is {step}. {before}", *changes]
        agreed = step if shared else agreed
    return [] if agreed else NOTHING_SHARED
