"""How far a run has come. It is the same on every rank, and a checkpoint holds all of it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..utils.metrics import MetricAccumulator
from .schedules import Schedule
from .stopping import Goal, Patience


@dataclass
class State:
    goal: Goal  # of the best checkpoint
    keep: int
    early_stop: Patience | None = None
    schedules: Sequence[Schedule] = ()
    step: int = 0
    owes_validation: bool = False  # it is due at this step, and has not been recorded yet
    validations: dict[int, dict[str, float]] = field(default_factory=dict)
    kept: list[int] = field(default_factory=list)  # the best steps, the best one first
    window: MetricAccumulator = field(
        default_factory=MetricAccumulator
    )  # training metrics since the last log

    @property
    def among_best(self) -> bool:
        return self.step in self.kept

    def record(self, metrics: dict[str, float]) -> None:
        self.validations[self.step] = metrics
        self.owes_validation = False
        self._announce(metrics)
        self.keep_best_of([*self.kept, self.step])

    def keep_best_of(self, steps: Iterable[int]) -> None:
        # Of equals, the earlier wins.
        ranked = sorted((self.goal.cost(self.validations.get(step, {})), step) for step in steps)
        self.kept = [step for cost, step in ranked if math.isfinite(cost)][: self.keep]

    def _announce(self, metrics: Mapping[str, float]) -> None:
        for listener in (*self.schedules, self.early_stop):
            if listener is not None:
                listener.observe(metrics)

    def outcome(self, total: int) -> str | None:
        """The run's final status, or None while there is more to do."""
        if self.owes_validation:
            return None
        if self.early_stop and self.early_stop.exhausted:
            return "early_stopped"
        return "finished" if self.step >= total else None

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "owes_validation": self.owes_validation,
            "validations": self.validations,
            "kept": self.kept,
            "window": self.window.sums(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.step, self.owes_validation = saved["step"], saved["owes_validation"]
        self.validations, self.kept = saved["validations"], saved["kept"][: self.keep]
        self.window.restore(saved["window"])
        # Patience and plateaus follow from the history, so changed settings simply apply.
        for metrics in self.validations.values():
            self._announce(metrics)
