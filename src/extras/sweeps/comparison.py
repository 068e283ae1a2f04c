"""Runs side by side: the settings that differ, the scores, and the curves."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...runner import config as configs
from ...runner.report import curves
from ...runner.report.run import load_run
from ...utils.errors import Refused
from ...utils.logging.console import aligned, number
from ...utils.run_folder import RunFolder
from . import sweep_table
from .status import scores_of, status_of

_INCIDENTAL = ("run_dir", "resume", "logger.", "launcher.")


def compare(paths: Sequence[Path], picture: Path, width: float) -> str:
    """Saves the curves as `picture`. Returns the table, on its side if that fits `width` better."""
    folders = list(dict.fromkeys(run for path in paths for run in _runs_in(path.resolve())))
    home = os.path.commonpath([folder.parent for folder in folders])
    runs = {os.path.relpath(folder, home): RunFolder(load_run(folder).folder) for folder in folders}
    settings = {name: configs.settings(configs.read(run.config)) for name, run in runs.items()}
    scores = {name: scores_of(run) for name, run in runs.items()}
    keys = _differing(list(settings.values()))
    metrics = list(dict.fromkeys(key for each in scores.values() for key in each))

    titles = [key.removesuffix("._target_") for key in keys]
    rows = [["run", *titles, "status", "step", "best at", *metrics, "weights"]]
    for name, run in runs.items():
        values = [configs.shown(settings[name][k]) if k in settings[name] else "" for k in keys]
        step, best = run.last_step(), run.read_summary().get("best") or {}
        cells = [number(scores[name][key]) if key in scores[name] else "" for key in metrics]
        cells.append(run.read_summary().get("weights_hash") or "")
        rows.append([name, *values, status_of(run), str(step), str(best.get("step", "")), *cells])
    curves.draw({name: curves.lines_to_draw(run) for name, run in runs.items()}, picture)
    table, turned = aligned(rows), aligned(list(zip(*rows, strict=True)))
    return table if _width(table) <= width else min(table, turned, key=_width)


def _width(table: str) -> int:
    return max(map(len, table.splitlines()))


def _runs_in(path: Path) -> list[Path]:
    if RunFolder(path).config.exists():
        return [path]
    inside = [path / name for name in sweep_table.trials(path)] or sorted(path.glob("*/"))
    runs = [folder for folder in inside if RunFolder(folder).config.exists()]
    if not runs:
        raise Refused(f"{path} is neither a run nor a folder of runs.")
    return runs


def _differing(settings: list[dict]) -> list[str]:
    """The keys whose values differ. Another target's own keys are no news, so they are left out."""

    def values(key: str) -> set[str]:
        target = f"{key.partition('.')[0]}._target_"
        swapped = len({each.get(target) for each in settings}) > 1
        return {repr(each.get(key)) for each in settings if key in each or not swapped}

    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if not key.startswith(_INCIDENTAL) and len(values(key)) > 1]
