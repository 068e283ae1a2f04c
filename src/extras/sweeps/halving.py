"""Successive halving: train all settings a little, and let only the best go on.

A *rung* is a step at which the trials pause. Each decision follows from their scores up to that
step alone. So the same command makes the same decisions again, however far the trials have come.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ...utils import metrics_file
from ...utils.errors import Refused
from ...utils.logging.console import number, say
from ...utils.run_folder import DONE
from .status import PAUSE_SCORES
from .trials import Trial, setting_of

MOST_SHOWN = 10  # settings


class Standing(NamedTuple):
    """Of one setting at one rung. The lowest is the best."""

    has_failed: bool
    cost: float
    setting: str  # breaks a tie, whatever order the trials ran in


def survivors(standings: Sequence[Standing], factor: int) -> list[Standing]:
    return sorted(standings)[: math.ceil(len(standings) / factor)]


def has_reached(trial: Trial, rung: int) -> bool:
    summary = trial.folder.read_summary()
    return str(rung) in summary.get(PAUSE_SCORES, {}) or summary.get("step", 0) > rung


def cost(trial: Trial, rung: float) -> float:
    """Its best score up to the rung, and negated if a high one is good."""
    monitor = trial.config["checkpoint"]["monitor"]
    logged = (line for line in metrics_file.read(trial.folder.metrics) if monitor in line)
    scores = {line["step"]: line[monitor] for line in logged}
    for step, metrics in trial.folder.read_summary().get(PAUSE_SCORES, {}).items():
        if int(step) == rung or rung == math.inf:
            scores[int(step)] = metrics.get(monitor)
    # A trial that was trained without halving may have no score that early.
    steps = [step for step in scores if step <= rung] or sorted(scores)[:1]
    known = (scores[step] for step in steps if scores[step] is not None)
    return min((sign(trial) * score for score in known), default=math.inf)


def sign(trial: Trial) -> int:
    return 1 if trial.config["checkpoint"]["mode"] == "min" else -1


class Halving:
    def __init__(self, first_step: int, factor: int) -> None:
        self.first_step, self.factor = first_step, factor
        # By rung. A search brings its trials in batches, and the later face the earlier ones too.
        self.standings: dict[int, dict[str, Standing]] = defaultdict(dict)

    def check(self, trials: Sequence[Trial]) -> None:
        goals = {(each.config["checkpoint"]["monitor"], sign(each)) for each in trials}
        if len(goals) > 1:
            raise Refused("Halving needs one checkpoint.monitor and mode for all of its trials.")

    def choose(self, trials: Sequence[Trial], rung: int) -> list[Trial]:
        """Returns those that go on, and marks the rest as pruned."""
        settings: dict[str, list[Trial]] = defaultdict(list)
        for trial in trials:
            settings[setting_of(trial.values)].append(trial)
        standings = self.standings[rung]
        for setting, own in settings.items():
            costs = [cost(trial, rung) for trial in own if not trial.error] or [math.inf]
            has_failed = any(trial.error for trial in own)
            standings[setting] = Standing(has_failed, statistics.fmean(costs), setting)
        kept = survivors(list(standings.values()), self.factor)
        kept = [each for each in kept if each.setting in settings]
        _announce(kept, len(settings), rung, trials[0])

        going_on = {each.setting for each in kept}
        for setting in settings.keys() - going_on:
            for trial in settings[setting]:
                _prune(trial, rung)
        return [trial for trial in trials if setting_of(trial.values) in going_on]


def _prune(trial: Trial, rung: int) -> None:
    status = trial.folder.read_summary().get("status")
    if not trial.error and status not in (*DONE, "pruned"):
        reason = f"Pruned: other settings were better at step {rung}."
        trial.folder.update_summary(status="pruned", reason=reason)


def _announce(kept: Sequence[Standing], count: int, rung: int, example: Trial) -> None:
    say(f"\nAt step {rung}, {len(kept)} of {count} settings go on{':' if kept else '.'}")
    monitor = example.config["checkpoint"]["monitor"]
    for each in kept[:MOST_SHOWN]:
        say(f"  {monitor} {number(sign(example) * each.cost):<7}  {each.setting}")


def savings(trials: Sequence[Trial]) -> str:
    summaries = [trial.folder.read_summary() for trial in trials]
    pruned = [each for each in summaries if each.get("status") == "pruned"]
    saved = sum(each.get("total_steps", each["step"]) - each["step"] for each in pruned)
    whole = saved + sum(each.get("step", 0) for each in summaries)
    return (
        f"Halving pruned {len(pruned)} of {len(trials)} trials, and saved {saved:,} of "
        f"{whole:,} steps ({saved / max(whole, 1):.0%})."
    )
