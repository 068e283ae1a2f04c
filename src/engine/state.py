"""How far a run has come, and what it has decided. A checkpoint holds all of it."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .optimizers.rates import LearningRate
from .stopping import Goal, Patience


@dataclass
class State:
    """Every rank has its own copy, and makes the same changes to it. Nothing here communicates."""

    # From the config:
    total: int  # steps
    goal: Goal | None  # what makes a checkpoint the best; None without a validation set
    keep: int
    early_stop: Patience | None = None
    rates: Sequence[LearningRate] = ()  # a schedule may follow the validations

    # Saved in checkpoints:
    step: int = 0  # steps done
    owes_validation: bool = False  # it is due at this step, and has not been recorded yet
    validations: dict[int, dict[str, float]] = field(default_factory=dict)  # by step
    kept: list[int] = field(default_factory=list)  # the best steps, the best one first
    permanent: list[int] = field(default_factory=list)  # the steps of checkpoint.keep_every
    # What this step's callbacks gave, until its line is logged. Only rank 0's values are used.
    callback_metrics: dict[str, float] = field(default_factory=dict)

    @property
    def among_best(self) -> bool:
        return self.step in self.kept

    @property
    def outcome(self) -> str | None:
        """The run's final status, or None while there is more to do."""
        if self.owes_validation:
            return None
        if self.early_stop and self.early_stop.exhausted:
            return "early_stopped"
        if self.step >= self.total:
            return "finished"
        return None

    def record(self, metrics: dict[str, float]) -> None:
        """Takes in this step's validation."""
        self.validations[self.step] = metrics
        self.owes_validation = False
        self._announce(metrics)
        self.keep_best_of([*self.kept, self.step])

    def keep_best_of(self, steps: Iterable[int]) -> None:
        if self.goal is not None:
            # Of two equal scores, the earlier step wins.
            ranked = sorted((self.goal.cost(self.validations.get(s, {})), s) for s in steps)
            self.kept = [step for cost, step in ranked if math.isfinite(cost)][: self.keep]

    def _announce(self, metrics: Mapping[str, float]) -> None:
        for listener in (*self.rates, self.early_stop):
            if listener is not None:
                listener.observe(metrics)

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "owes_validation": self.owes_validation,
            "validations": self.validations,
            "kept": self.kept,
            "permanent": self.permanent,
            "callback_metrics": self.callback_metrics,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.step, self.owes_validation = saved["step"], saved["owes_validation"]
        self.validations, self.kept = saved["validations"], saved["kept"][: self.keep]
        self.permanent, self.callback_metrics = saved["permanent"], saved["callback_metrics"]
        # Patience and plateaus follow from the history, so changed settings simply apply.
        for metrics in self.validations.values():
            self._announce(metrics)
