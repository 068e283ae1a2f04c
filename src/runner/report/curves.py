"""Learning curves as a picture."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...utils.run_folder import RunFolder

PANEL_LIMIT = 9
LEGEND_LIMIT = 20
_DULL = ("step", "samples", "lr", "grad_norm")


def draw_run(folder: RunFolder) -> None:
    best = folder.read_summary().get("best")
    draw({"": folder.history()}, folder.path / "curves.png", best and best["step"])


def draw(
    histories: Mapping[str, Sequence[Mapping[str, Any]]], path: Path, best_step: int | None = None
) -> None:
    """A panel for each metric, and a colour for each run."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure  # not pyplot, which would disturb a notebook's figures

    names = dict.fromkeys(name for lines in histories.values() for line in lines for name in line)
    shown = [name for name in names if name.rpartition("/")[2] not in _DULL][:PANEL_LIMIT]
    rows = math.ceil(len(shown) / 3) or 1
    columns = math.ceil(len(shown) / rows) or 1
    legend_rows = math.ceil(min(len(histories), LEGEND_LIMIT) / 2) if any(histories) else 0
    width, height = 4.2 * columns, 2.9 * rows + 0.25 * legend_rows
    figure = Figure((width, height))
    # Margins in inches. An automatic layout would take as long as the drawing.
    sides = {"left": 0.7 / width, "right": 1 - 0.2 / width, "top": 1 - 0.35 / height}
    bottom = (0.55 + 0.25 * legend_rows) / height
    figure.subplots_adjust(**sides, bottom=bottom, wspace=0.22, hspace=0.42)
    palette, handles = colormaps["tab10" if len(histories) <= 10 else "tab20"], {}
    for place, name in enumerate(shown, 1):
        axes = figure.add_subplot(rows, columns, place)
        for number, (label, lines) in enumerate(histories.items()):
            points = [(line["step"], line[name]) for line in lines if line.get(name) is not None]
            if points:
                steps, values = zip(*points, strict=True)
                marker, colour = "." if len(points) < 40 else "", palette(number % palette.N)
                (handles[label],) = axes.plot(steps, values, marker=marker, color=colour)
        if best_step is not None and name.startswith("val/"):
            axes.axvline(best_step, color="grey", linestyle=":", label="best checkpoint")
            axes.legend(frameon=False, fontsize="small")
        axes.set_title(name, y=1, parse_math=False)
        axes.set_xlabel("step")
        axes.locator_params(nbins=5)
        axes.grid(alpha=0.25)
    if legend_rows and handles:
        labels = list(handles)[:LEGEND_LIMIT]
        texts = [label.replace("$", r"\$") for label in labels]
        drawn = [handles[label] for label in labels]
        figure.legend(drawn, texts, loc="lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)
