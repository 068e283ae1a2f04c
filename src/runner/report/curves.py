"""Learning curves as a picture."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...utils import metrics_file
from ...utils.metric_names import is_validation, split_of
from ...utils.run_folder import RunFolder

PANEL_LIMIT = 9
LEGEND_LIMIT = 20
POINT_LIMIT = 10_000  # on one curve
LINE_STYLES = ("-", "--", ":", "-.")
_DULL = ("step", "samples", "lr", "grad_norm")


def draw_run(folder: RunFolder) -> None:
    best = folder.read_summary().get("best")
    draw({"": lines_to_draw(folder)}, folder.curves, best and best["step"])


def lines_to_draw(folder: RunFolder) -> list[dict[str, Any]]:
    return metrics_file.thinned(folder.metrics, POINT_LIMIT)


def draw(
    histories: Mapping[str, Sequence[Mapping[str, Any]]], path: Path, best_step: int | None = None
) -> None:
    """A panel for each metric, a colour for each run, and a line style for each validation set."""
    from matplotlib import colormaps
    from matplotlib.figure import Figure  # not pyplot, which would disturb a notebook's figures
    from matplotlib.lines import Line2D

    names = dict.fromkeys(name for lines in histories.values() for line in lines for name in line)
    shown = _panels(names)
    sets = list(dict.fromkeys(split_of(name) for name in names if is_validation(name)))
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
    for place, (title, metrics) in enumerate(shown.items(), 1):
        axes, entries = figure.add_subplot(rows, columns, place), {}
        for name in metrics:
            which = sets.index(split_of(name)) if is_validation(name) else 0
            style = LINE_STYLES[which % len(LINE_STYLES)]
            for number, (label, lines) in enumerate(histories.items()):
                points = [
                    (line["step"], line[name]) for line in lines if line.get(name) is not None
                ]
                # With a single run, the colours are free to tell the sets apart too.
                colour = palette((number if len(histories) > 1 else which) % palette.N)
                if points:
                    marker = "." if len(points) < 40 else ""
                    axes.plot(*zip(*points, strict=True), marker=marker, color=colour, ls=style)
                    handles[label] = Line2D([], [], color=colour)
            if len(metrics) > 1:
                key_colour = "black" if len(histories) > 1 else colour
                entries[split_of(name)] = Line2D([], [], color=key_colour, ls=style)
        if best_step is not None and is_validation(metrics[0]):
            entries["best checkpoint"] = axes.axvline(best_step, color="grey", ls=":")
        if entries:
            axes.legend(entries.values(), _plain(entries), frameon=False, fontsize="small")
        axes.set_title(title, y=1, parse_math=False)
        axes.set_xlabel("step")
        axes.locator_params(nbins=5)
        axes.grid(alpha=0.25)
    if legend_rows and handles:
        labels = list(handles)[:LEGEND_LIMIT]
        drawn = [handles[label] for label in labels]
        figure.legend(drawn, _plain(labels), loc="lower center", ncols=2, frameon=False)
    figure.savefig(path, dpi=100)


def _panels(names: Iterable[str]) -> dict[str, list[str]]:
    """Each panel's title and metrics. The validation sets share one panel for each metric."""
    groups: dict[str, list[str]] = {}
    # Callbacks may log many numbers, so they come last.
    for name in sorted(names, key=lambda n: (split_of(n) != "train", not is_validation(n))):
        if name.rpartition("/")[2] not in _DULL:
            shared = f"val*/{name.partition('/')[2]}" if is_validation(name) else name
            groups.setdefault(shared, []).append(name)
    first = list(groups.items())[:PANEL_LIMIT]
    return {title if len(group) > 1 else group[0]: group for title, group in first}


def _plain(labels: Iterable[str]) -> list[str]:
    """matplotlib would read what stands between dollar signs as a formula."""
    return [label.replace("$", r"\$") for label in labels]
