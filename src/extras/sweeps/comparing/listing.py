"""A row for each run: the settings in which it differs from the others, and its scores."""

from collections.abc import Sequence

from ....runner.config import shown
from ....utils.logging.console import aligned, number
from .grouping import differing
from .runs import Stored


def listing(runs: Sequence[Stored], width: float) -> str:
    """On its side, if that fits `width` better."""
    keys = differing(runs)
    metrics = list(dict.fromkeys(key for run in runs for key in run.scores))
    titles = [key.removesuffix("._target_") for key in keys]
    rows = [["run", *titles, "status", "step", "best at", *metrics, "weights"]]
    for run in runs:
        values = [shown(run.settings[key]) if key in run.settings else "" for key in keys]
        steps = str(run.folder.last_step()), str((run.summary.get("best") or {}).get("step", ""))
        scores = [number(run.scores[key]) if key in run.scores else "" for key in metrics]
        weights = run.summary.get("weights_hash") or ""
        rows.append([run.name, *values, run.status, *steps, *scores, weights])
    table, turned = aligned(rows), aligned(list(zip(*rows, strict=True)))
    return table if _width(table) <= width else min(table, turned, key=_width)


def _width(table: str) -> int:
    return max(map(len, table.splitlines()))
