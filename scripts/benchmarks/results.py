"""Measurements as a Markdown table and a chart."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from . import OURS
from .cases import Case

LIKE_LOSS = 0.2  # the contenders shuffle and initialise differently


@dataclass(frozen=True)
class Measured:
    case: Case
    results: dict[str, list]  # for each contender and repeat: its figure, and its loss or None

    def figures(self, name: str) -> list[float]:
        return [figure for figure, _ in self.results[name]]

    def median(self, name: str) -> float:
        return statistics.median(self.figures(name))

    def losses(self) -> dict[str, float]:
        trained = {name: runs for name, runs in self.results.items() if runs[0][1] is not None}
        return {name: statistics.median(loss for _, loss in runs) for name, runs in trained.items()}

    def unlike_losses(self) -> list[str]:
        """The contenders that did not learn what the others did: their times mean nothing."""
        losses = self.losses()
        usual = statistics.median(losses.values() or [0])
        return [
            name
            for name, loss in losses.items()
            if not math.isclose(loss, usual, rel_tol=LIKE_LOSS)
        ]

    def table(self) -> str:
        losses, ours = self.losses(), self.median(next(iter(self.results)))
        lines = [
            f"### {self.case.title}",
            "",
            f"| | {self.case.unit} | range | against the first | mean loss |",
        ]
        lines.append("|---|--:|--:|--:|--:|")
        for name in self.results:
            figures, median = self.figures(name), self.median(name)
            loss = f"{losses[name]:.3f}" if name in losses else ""
            spread = f"{min(figures):.4g} to {max(figures):.4g}"
            lines.append(f"| {name} | {median:.4g} | {spread} | {median / ours:.2f} | {loss} |")
        lines.append("")
        for target in self.case.targets:
            ratio = self.median(target.peer) / self.median(target.ours)
            goal = target.speedup
            verdict = "met" if ratio >= goal else "MISSED"
            lines.append(
                f"- {target.peer} / {target.ours}: {ratio:.2f}, target {goal:.2f}: {verdict}"
            )
        lines += [f"- {name} did not reach a like loss." for name in self.unlike_losses()]
        return "\n".join(lines) + "\n"


def chart(measured: list[Measured], path: Path) -> None:
    from matplotlib.figure import Figure

    heights = [len(each.results) + 1.5 for each in measured]
    figure = Figure((8, 0.3 * sum(heights) + 0.3), layout="constrained")
    panels = figure.subplots(len(measured), squeeze=False, height_ratios=heights)[:, 0]
    for axes, each in zip(panels, measured, strict=True):
        names = sorted(each.results, key=each.median, reverse=True)
        medians = [each.median(name) for name in names]
        spread = [
            [abs(end(each.figures(name)) - each.median(name)) for name in names]
            for end in (min, max)
        ]
        colours = ["tab:blue" if name.startswith(OURS) else "silver" for name in names]
        axes.bar_label(axes.barh(names, medians, xerr=spread, color=colours), fmt="%.3g", padding=3)
        axes.set_title(f"{each.case.title} ({each.case.unit})", loc="left", fontsize=10)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.set_xticks([])
        axes.margins(x=0.1)
    figure.savefig(path, dpi=100)
