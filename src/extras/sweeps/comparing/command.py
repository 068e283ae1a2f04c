"""What scripts/compare.py does with its arguments."""

from collections.abc import Sequence
from pathlib import Path

from ....runner.report import curves
from ....utils.errors import Refused
from ....utils.logging.console import say, warn
from . import bands, differences, doubts, formats, grouping, runs, table
from .grouping import Setting
from .listing import listing


def diff(paths: Sequence[Path]) -> None:
    found, _ = runs.find(paths)
    if len(found) != 2:
        raise Refused(f"--diff compares two runs, but these folders hold {len(found)}.")
    say(differences.report(*found))


def compare(
    paths: Sequence[Path],
    picture: Path,
    width: float,
    metrics: Sequence[str] = (),
    baseline: Sequence[str] = (),
    best_over: Sequence[str] = (),
    file: Path | None = None,
) -> None:
    if file:
        formats.check_suffix(file)
    found, unstarted = runs.find(paths)
    settings, doubles = grouping.group(found)
    asks_for_table = bool(metrics or baseline or best_over or file)
    has_repeats = any(len(setting.runs) > 1 for setting in settings)
    if not asks_for_table:
        say(listing(found, width))
    metrics = list(dict.fromkeys(metrics)) or _monitored(settings)
    if asks_for_table or (has_repeats and metrics):
        made = table.build(settings, metrics, baseline, best_over)
        made.doubts += doubts.about_runs(settings, metrics, unstarted, doubles)
        settings = list(dict.fromkeys(row.setting for row in made.rows))
        made.doubts += doubts.about_likeness(settings)
        say(("" if asks_for_table else "\n") + formats.as_text(made))
        for doubt in dict.fromkeys(made.doubts):
            warn(f"\n{doubt}")
        if file:
            formats.write(made, file)
            say(f"\nThe table is in {file}")

    picture.parent.mkdir(parents=True, exist_ok=True)
    if has_repeats or asks_for_table:
        bands.draw(settings[: curves.LEGEND_LIMIT], picture)
        which = f" of the first {curves.LEGEND_LIMIT} settings" * (
            len(settings) > curves.LEGEND_LIMIT
        )
    else:
        curves.draw({run.name: curves.lines_to_draw(run.folder) for run in found}, picture)
        which = ""
    say(f"\nThe curves{which} are in {picture}")


def _monitored(settings: Sequence[Setting]) -> list[str]:
    """The metrics that chose the best checkpoints, or without a validation set the test loss."""
    done = [run for setting in settings for run in setting.done]
    monitors = ((run.summary.get("best") or {}).get("monitor") or "test/loss" for run in done)
    return [name for name in dict.fromkeys(monitors) if any(name in run.scores for run in done)]
