"""Where a run stands, be it finished, live or killed."""

from typing import Any

from ...utils import metrics_file
from ...utils.metric_names import is_validation
from ...utils.run_folder import RunFolder

PAUSE_SCORES = "scores_at_pauses"  # in a trial's summary: its validation metrics, by step


def status_of(folder: RunFolder) -> str:
    """A run that was killed could not say so itself."""
    status = folder.read_summary().get("status", "waiting")
    return "killed" if status == "running" and not folder.is_live() else status


def scores_of(folder: RunFolder) -> dict[str, Any]:
    """The best checkpoint's scores. A run that is not done has only its validation's."""
    summary = folder.read_summary()
    scores = summary.get("metrics")
    if not scores and summary.get("best"):
        line = metrics_file.at_step(folder.metrics, summary["best"]["step"])
        scores = {key: value for key, value in line.items() if is_validation(key)}
    scores = scores or at_pause(summary)
    return {key: value for key, value in scores.items() if not key.endswith("/samples")}


def threads_of(folder: RunFolder) -> int | None:
    """Of each rank, in the run's last launch."""
    launches = folder.launches()
    return launches[-1].get("threads") if launches else None


def at_pause(summary: dict[str, Any]) -> dict[str, Any]:
    """The scores of a trial that stands at one of its pauses."""
    return summary.get(PAUSE_SCORES, {}).get(str(summary.get("step")), {})
