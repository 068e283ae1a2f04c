"""Each setting's mean learning curve, in a band of one standard deviation."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....runner.report import curves
from ....utils import metrics_file
from ....utils.metric_names import is_validation
from .grouping import Setting

POINT_LIMIT = 2000  # of one run's curve
Band = tuple[list[int], np.ndarray, np.ndarray]  # steps, means and standard deviations


def bands_of(setting: Setting) -> dict[str, Band]:
    """By metric. Only steps that all runs have count, or the mean would jump where one ends."""
    runs = setting.done or list(setting.runs.values())
    values: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        for line in metrics_file.thinned(run.folder.metrics, POINT_LIMIT):
            for name, value in line.items():
                is_shown = is_validation(name) or name.endswith("loss")
                if is_shown and value is not None and not name.endswith("/samples"):
                    values[name][line["step"]].append(value)
    bands = {}
    for name, by_step in values.items():
        if steps := sorted(step for step, each in by_step.items() if len(each) == len(runs)):
            scores = np.array([by_step[step] for step in steps])
            bands[name] = steps, scores.mean(1), scores.std(1, ddof=min(1, len(runs) - 1))
    return bands


def draw(settings: Sequence[Setting], path: Path) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    drawn = {setting.name: bands_of(setting) for setting in settings}
    names = dict.fromkeys(name for bands in drawn.values() for name in bands)
    metrics = sorted(names, key=is_validation)[: curves.PANEL_LIMIT]
    rows = math.ceil(len(metrics) / 3) or 1
    columns = math.ceil(len(metrics) / rows) or 1
    size = 4.2 * max(columns, 2), 2.9 * rows + 0.25 * math.ceil(len(drawn) / 2) + 0.4
    figure, handles = Figure(size, layout="constrained"), dict[str, Any]()
    palette = colormaps["tab10" if len(drawn) <= 10 else "tab20"]
    for place, metric in enumerate(metrics, 1):
        axes = figure.add_subplot(rows, columns, place)
        for number, (label, bands) in enumerate(drawn.items()):
            if metric in bands:
                steps, mean, spread = bands[metric]
                colour, marker = palette(number), "." if len(steps) < 40 else ""
                (handles[label],) = axes.plot(steps, mean, color=colour, marker=marker)
                axes.fill_between(
                    steps, mean - spread, mean + spread, color=colour, alpha=0.2, lw=0
                )
        axes.set_title(metric, parse_math=False)
        axes.set_xlabel("step")
        axes.locator_params(nbins=5)
        axes.grid(alpha=0.25)
    if handles:
        title = "Mean over seeds and folds, ± one standard deviation"
        legend = figure.legend(
            handles.values(),
            handles,
            title=title,
            loc="outside lower center",
            ncols=2,
            frameon=False,
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    figure.savefig(path, dpi=100)
