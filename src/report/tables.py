"""What the sweep's table and the comparison share."""

from collections.abc import Sequence
from typing import Any

from ..utils.run_folder import RunFolder


def status_of(folder: RunFolder) -> str:
    """A run that was killed could not say so itself."""
    status = folder.read_summary().get("status", "waiting")
    return "killed" if status == "running" and not folder.is_live() else status


def scores_of(folder: RunFolder) -> dict[str, Any]:
    """The best checkpoint's scores. A run that is not done has only its validation's."""
    summary = folder.read_summary()
    scores = summary.get("metrics")
    if not scores and summary.get("best"):
        lines = [line for line in folder.history() if line["step"] == summary["best"]["step"]]
        scores = {
            key: value for line in lines for key, value in line.items() if key.startswith("val/")
        }
    return {key: value for key, value in (scores or {}).items() if not key.endswith("/samples")}


def as_text(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, with the first row as the header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rule = ["-" * width for width in widths]
    return "\n".join(
        "  ".join(map(str.ljust, row, widths)).rstrip() for row in (rows[0], rule, *rows[1:])
    )
