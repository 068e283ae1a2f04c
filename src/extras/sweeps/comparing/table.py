"""The rows of a table: each setting's mean, and its difference from the baseline."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ....utils.errors import Refused, did_you_mean, first_few
from ....utils.metric_names import is_validation
from . import grouping, significance
from .grouping import Setting
from .significance import Difference


@dataclass
class Row:
    setting: Setting
    metric: str
    values: dict[tuple, float]  # by seed and fold
    is_baseline: bool = False
    difference: Difference | None = None

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values.values()) if self.values else None

    @property
    def std(self) -> float | None:
        return statistics.stdev(self.values.values()) if len(self.values) > 1 else None


@dataclass
class Table:
    rows: list[Row] = field(default_factory=list)
    method: list[str] = field(default_factory=list)  # sentences for its caption
    doubts: list[str] = field(default_factory=list)


def build(
    settings: Sequence[Setting],
    metrics: Sequence[str],
    baseline: Sequence[str],
    tuned: Sequence[str],
) -> Table:
    _check_metrics(settings, metrics)
    table = Table(method=["Mean and standard deviation over n runs."])
    if tuned:
        settings = _best_of_each(settings, tuned, table)
    table.rows = [Row(each, metric, each.values(metric)) for metric in metrics for each in settings]
    if baseline:
        _compare(table, _baselines(settings, baseline, tuned))
    return table


def _check_metrics(settings: Sequence[Setting], metrics: Sequence[str]) -> None:
    known = list(dict.fromkeys(k for each in settings for run in each.done for k in run.scores))
    if not (known and metrics):
        raise Refused("No run has finished with a score, so there is nothing to put in a table.")
    for metric in metrics:
        if metric not in known:
            raise Refused(
                f"No finished run has {metric}.{did_you_mean(metric, known)} "
                f"They have {', '.join(known)}."
            )


def _best_of_each(settings: Sequence[Setting], tuned: Sequence[str], table: Table) -> list[Setting]:
    """Of the settings that differ only in the `tuned` keys, the best by validation."""
    columns = list(settings[0].labels)
    for key in tuned:
        if key not in columns:
            raise Refused(
                f"--best-over {key}: the runs do not differ in that.{did_you_mean(key, columns)}"
            )
    methods: dict[tuple, list[Setting]] = defaultdict(list)
    for setting in settings:
        methods[tuple(v for key, v in setting.labels.items() if key not in tuned)].append(setting)
    chosen, monitors = [], set()
    for rivals in methods.values():
        # A rate that diverged on four seeds must not win with the fifth.
        most = max(len(each.done) for each in rivals)
        whole = [each for each in rivals if len(each.done) == most]
        if most == 0:
            chosen.append(rivals[0])
            continue
        monitor, mode = _goal_of(whole)
        monitors.add(monitor)
        means = {s: statistics.fmean(run.summary["best"]["value"] for run in s.done) for s in whole}
        chosen.append((min if mode == "min" else max)(whole, key=means.__getitem__))
        table.doubts += _at_an_end(chosen[-1], rivals, tuned)
    table.method.append(
        f"{', '.join(tuned)} was chosen by the mean of {' or '.join(sorted(monitors))}."
    )
    return chosen


def _goal_of(settings: Sequence[Setting]) -> tuple[str, str]:
    bests = [run.summary.get("best") or {} for each in settings for run in each.done]
    (monitor, mode), *others = {(best.get("monitor"), best.get("mode")) for best in bests}
    if others or not (monitor and mode and is_validation(monitor)):
        raise Refused(
            "--best-over chooses by validation, so the runs need a validation set and one "
            f"checkpoint.monitor. These do not:{first_few([each.name for each in settings], 3)}"
        )
    return monitor, mode


def _at_an_end(best: Setting, rivals: Sequence[Setting], tuned: Sequence[str]) -> list[str]:
    doubts = []
    for key in tuned:
        try:
            tried = sorted({float(each.labels[key]) for each in rivals})
        except ValueError:  # no numbers
            continue
        if len(tried) > 1 and float(best.labels[key]) in (tried[0], tried[-1]):
            doubts.append(
                f"{best.name} is at an end of the range of {key}. A better may lie beyond."
            )
    return doubts


def _baselines(
    settings: Sequence[Setting], baseline: Sequence[str], tuned: Sequence[str]
) -> dict[Setting, Setting | None]:
    """For each setting, its baseline. Of several, that is the one that is like it otherwise."""
    wishes = {}
    for text in baseline:
        key, equals, value = text.lstrip("+").partition("=")
        if not (key and equals):
            raise Refused(f"--baseline {text}: write KEY=VALUE, such as task=classify.")
        wishes[key] = value
    found = [each for each in settings if all(grouping.has(each, *w) for w in wishes.items())]
    if not found or len(found) == len(settings):
        raise Refused(
            f"--baseline {' '.join(baseline)} fits {'all' if found else 'none'} of the table's "
            f"settings:{first_few([each.name for each in settings])}"
        )
    varied = [
        k for k in found[0].labels if k not in tuned and len({s.labels[k] for s in found}) > 1
    ]
    by_labels = {tuple(each.labels[key] for key in varied): each for each in found}
    return {each: by_labels.get(tuple(each.labels[key] for key in varied)) for each in settings}


def _compare(table: Table, baselines: dict[Setting, Setting | None]) -> None:
    for row in table.rows:
        baseline = baselines[row.setting]
        row.is_baseline = baseline is row.setting
        theirs = baseline.values(row.metric) if baseline else {}
        if row.is_baseline or not row.values:
            continue
        if pairs := [(v, theirs[repeat]) for repeat, v in row.values.items() if repeat in theirs]:
            row.difference = significance.paired(*zip(*pairs, strict=True))
        table.doubts += _doubts_of_pairs(row, len(pairs), len(theirs))

    # A comparison that could not be tested still counts as one.
    compared = [(row, row.difference) for row in table.rows if row.difference]
    corrected = significance.holm([1.0 if each.p is None else each.p for _, each in compared])
    for (row, difference), p in zip(compared, corrected, strict=True):
        row.difference = difference if difference.p is None else replace(difference, p=p)
    correction = f", with Holm's correction for {len(compared)} comparisons" * (len(compared) > 1)
    table.method.append(
        f"Differences from the baseline pair runs of the same seed and fold. Each has its own "
        f"{significance.CONFIDENCE:.0%} interval. p is from a paired t-test{correction}."
    )
    if len({repeat[1] for row, _ in compared for repeat in row.values}) > 1:
        table.doubts.append("Folds share training samples, so the intervals may be too narrow.")


def _doubts_of_pairs(row: Row, pairs: int, of_baseline: int) -> list[str]:
    name, doubts = row.setting.name, []
    if pairs == 0:
        return [f"{name} has no baseline with the same seeds and other settings."]
    if pairs < max(len(row.values), of_baseline):
        doubts.append(f"The difference of {name} rests on the {pairs} runs that have a partner.")
    if row.difference and row.difference.p is None:
        why = "only one pair" if pairs == 1 else "the same difference in every pair"
        doubts.append(f"{name} has {why}, so it has no interval and no p.")
    return doubts
