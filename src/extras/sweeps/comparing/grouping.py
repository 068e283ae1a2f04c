"""Sorts runs into settings. The runs of one setting differ only in their seed and fold."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ....runner.config import shown
from ....utils.project import PACKAGE, ROOT
from ..trials import REPEATS
from .runs import Stored

INCIDENTAL = ("run_dir", "resume", "logger.", "launcher.", "halving.")
# How a run was run, and not what it is. These count only if they are swept, or if nothing else
# tells two runs apart.
CIRCUMSTANCES = (
    *("trainer.gpus", "trainer.nodes", "trainer.device", "trainer.max_time", "trainer.timeout"),
    *("trainer.log_every", "checkpoint.every", "checkpoint.interval", "checkpoint.keep"),
    *("data.num_workers", "vars."),
)
SOURCE = "folder"  # the last resort, as for one config before and after a change to the code
Labels = dict[str, str]  # by column. A setting that lacks a key has no text there


@dataclass(eq=False)
class Setting:
    labels: Labels
    runs: dict[tuple, Stored]  # by seed and fold

    @property
    def name(self) -> str:
        return " ".join(f"{k}={text}" for k, text in self.labels.items() if text) or "(all)"

    @property
    def done(self) -> list[Stored]:
        return [run for run in self.runs.values() if run.is_done]

    def values(self, metric: str) -> dict[tuple, float]:
        """By seed and fold, of the runs that are done and have a finite score."""
        scores = {run.repeat: run.scores.get(metric) for run in self.done}
        return {repeat: score for repeat, score in scores.items() if score is not None}


def group(runs: Sequence[Stored]) -> tuple[list[Setting], list[Stored]]:
    """The settings, and the runs that are left out because they repeat another."""
    columns = _columns(runs)
    spare = {key: _of_config(key) for key in differing(runs) if key.startswith(CIRCUMSTANCES)}
    for key, column in (spare | {SOURCE: lambda run: run.source}).items():
        if _count_apart(runs, columns | {key: column}) > _count_apart(runs, columns):
            columns[key] = column
    settings: dict[tuple, Setting] = {}
    doubles = []
    for run in sorted(runs, key=lambda run: not run.is_done):
        labels = {key: column(run) for key, column in columns.items()}
        setting = settings.setdefault(tuple(labels.values()), Setting(labels, {}))
        if setting.runs.setdefault(run.repeat, run) is not run:
            doubles.append(run)
    # Rows follow the columns from left to right, with each column's values in their given order.
    order = {key: list(dict.fromkeys(map(column, runs))) for key, column in columns.items()}

    def place(setting: Setting) -> list[int]:
        return [order[key].index(text) for key, text in setting.labels.items()]

    return sorted(settings.values(), key=place), doubles


Column = Callable[[Stored], str]


def _columns(runs: Sequence[Stored]) -> dict[str, Column]:
    """What was swept in a sweep, under the names that it had there, and all else that differs."""
    columns: dict[str, Column] = {}
    if len({run.folder.path.parent for run in runs}) == 1:
        for key in runs[0].swept:
            if key not in REPEATS and all(key in run.swept for run in runs):
                columns[key] = lambda run, key=key: shown(run.swept[key])  # type: ignore[misc]
    # A group's option or a variable stands for all the keys that it sets.
    options = [c for key, c in columns.items() if key not in runs[0].settings or "vars." in key]
    for key in differing(runs):
        column, title = _of_config(key), key.removesuffix("._target_")
        is_implied = options and _follows_from(column, options, runs)
        if not (key.startswith(CIRCUMSTANCES) or is_implied or _is_of_the_repeat(key, runs)):
            columns.setdefault(key if title in columns else title, column)
    return {key: column for key, column in columns.items() if len(set(map(column, runs))) > 1}


def differing(runs: Sequence[Stored]) -> list[str]:
    """The keys whose values differ. Another target's own keys are no news, so they are left out."""

    def differs(key: str) -> bool:
        target = f"{key.partition('.')[0]}._target_"
        swapped = len({run.settings.get(target) for run in runs}) > 1
        counted = (run.settings for run in runs if key in run.settings or not swapped)
        return len({repr(settings.get(key)) for settings in counted}) > 1

    keys = dict.fromkeys(key for run in runs for key in run.settings)
    return [key for key in keys if not key.startswith(INCIDENTAL) and differs(key)]


def _of_config(key: str) -> Column:
    def column(run: Stored) -> str:
        if key.endswith("._target_") and key in run.settings:
            return _option_with(key.removesuffix("._target_"), run.settings[key])
        return shown(run.settings[key]) if key in run.settings else ""

    return column


@cache
def _option_with(section: str, target: str) -> str:
    """A config stores the `_target_`, but users know it by its file, as in task=classify."""
    names = [
        path.stem for path in ROOT.glob(f"conf/{section}/*.yaml") if _target_in(path) == target
    ]
    return names[0] if len(names) == 1 else shown(target)


def _target_in(file: Path) -> Any:
    content = yaml.safe_load(file.read_bytes())
    target = str(content.get("_target_")) if isinstance(content, dict) else ""
    inside = target.removeprefix(f"{PACKAGE}.")
    return target if inside == target else f"${{pkg:{inside}}}"


def _follows_from(column: Column, others: Iterable[Callable], runs: Sequence[Stored]) -> bool:
    seen: dict[Hashable, set[str]] = defaultdict(set)
    for run in runs:
        seen[tuple(other(run) for other in others)].add(column(run))
    return all(len(texts) == 1 for texts in seen.values())


def _is_of_the_repeat(key: str, runs: Sequence[Stored]) -> bool:
    """The seed and the fold, and a key that is made from one, as in init_from=seed-${seed}."""

    def is_made_from(repeat: str) -> bool:
        pairs = {(repr(run.settings.get(key)), str(run.settings.get(repeat))) for run in runs}
        holds_it = all(value == n or (value[0] in "'\"" and n in value) for value, n in pairs)
        return holds_it and len(pairs) == len(dict(pairs)) == len({n for _, n in pairs})

    return key in REPEATS or any(map(is_made_from, REPEATS))


def _count_apart(runs: Sequence[Stored], columns: dict[str, Column]) -> int:
    return len({(run.repeat, *(column(run) for column in columns.values())) for run in runs})


def has(setting: Setting, key: str, wanted: str) -> bool:
    """Whether the setting has this value, written as on a command line."""
    run = next(iter(setting.runs.values()))
    texts = [setting.labels.get(key), _of_config(key)(run), _of_config(f"{key}._target_")(run)]
    if target := run.settings.get(key if key.endswith("._target_") else f"{key}._target_"):
        texts += [shown(target), f"{PACKAGE}.{shown(target)}", shown(target).rpartition(".")[2]]
    return any(text and _as_value(text) == _as_value(wanted) for text in texts)


def _as_value(text: str) -> float | str:
    """So that 1e-3 is 0.001, and [1,2] is [1, 2]."""
    try:
        return float(text)
    except ValueError:
        return text.lower().replace(" ", "")
