"""A sweep's list of trials, its summary.csv, and the ranking of its settings."""

import json
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from ...utils import files
from ...utils.logging.console import aligned, number
from ...utils.run_folder import DONE, FORMAT, RunFolder, check_format
from .status import scores_of, status_of, threads_of
from .trials import setting_of

RECORD, TABLE = "sweep.json", "summary.csv"


def record(sweep: Path) -> dict[str, Any]:
    if not (sweep / RECORD).exists():
        return {"format": FORMAT, "trials": {}}
    stored = json.loads((sweep / RECORD).read_text("utf-8"))
    check_format(stored["format"], sweep)
    return stored


def trials(sweep: Path) -> dict[str, dict[str, Any]]:
    return record(sweep)["trials"]


def note(sweep: Path, fields_by_trial: dict[str, dict[str, Any]], **of_the_sweep: Any) -> None:
    known = record(sweep) | of_the_sweep
    for name, fields in fields_by_trial.items():
        known["trials"][name] = known["trials"].get(name, {}) | fields
    sweep.mkdir(parents=True, exist_ok=True)
    files.write_text(sweep / RECORD, files.to_json(known, indent=2))


def pause_of(trial: RunFolder) -> int | None:
    """The step at which its sweep wants this trial to stop for now."""
    files.refresh(trial.path.parent)  # another node may have written it a moment ago
    return trials(trial.path.parent).get(trial.path.name, {}).get("pause")


def refresh(sweep: Path) -> None:
    """Rewrites summary.csv, if `sweep` is a sweep's folder."""
    if not (sweep / RECORD).exists():
        return
    with files.one_at_a_time(sweep):
        rows = []
        for name, trial in trials(sweep).items():
            folder = RunFolder(sweep / name)
            summary, status = folder.read_summary(), status_of(folder)
            error = summary["reason"] if status == "failed" else trial.get("error")
            rows.append(
                {
                    "trial": name,
                    **trial["overrides"],
                    "status": "failed" if error else status,
                    "step": summary.get("step"),
                    **scores_of(folder),
                    "threads": threads_of(folder),
                    "error": error and error.splitlines()[-1],
                }
            )
        last = ("threads", "error")
        columns = [*dict.fromkeys(key for row in rows for key in row if key not in last), *last]
        files.write_csv(sweep / TABLE, columns, ([row.get(key) for key in columns] for row in rows))


def final_best(trial: RunFolder) -> dict[str, Any] | None:
    """The summary's entry for the best checkpoint, once the trial is done."""
    summary = trial.read_summary()
    return summary["best"] if summary.get("status") in DONE else None


def ranking(sweep: Path) -> str:
    """The settings from best to worst by the validation metric. Test scores play no part."""
    values: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    unranked = 0
    for name, trial in trials(sweep).items():
        best = final_best(RunFolder(sweep / name))
        if best and best["monitor"] is None:
            unranked += 1
        elif best:
            setting = setting_of(trial["overrides"])
            values[best["monitor"], best["mode"]][setting].append(best["value"])
    tables = []
    for (monitor, mode), settings in values.items():
        order = sorted(settings, key=lambda s: statistics.fmean(settings[s]), reverse=mode == "max")
        rows: list[list] = [["#", "setting", f"{monitor} (mean)", "std", "runs"]]
        for place, setting in enumerate(order, 1):
            scores = settings[setting]
            spread = f"± {statistics.stdev(scores):.2g}" if len(scores) > 1 else ""
            rows.append([place, setting, number(statistics.fmean(scores)), spread, len(scores)])
        tables.append(aligned(rows))
    if unranked:
        tables.append(f"{unranked} of the trials had no validation set, so they are not ranked.")
    return "\n\n".join(tables) or "No trial has finished."
