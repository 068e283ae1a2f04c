"""The learning rate as a function of the step: each schedule scales the optimizer's own rate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..utils.rules import Count, Fraction, Index, Mode, NotNegative, Share
from .stopping import Goal, Patience


@dataclass
class Schedule:
    """A linear warm-up, then a constant rate. Subclasses override `decay`."""

    warmup_steps: Index = 0

    def factor(self, steps_done: int, total: int) -> float:
        """The next step's learning rate, as a multiple of `optimizer.lr`."""
        if steps_done < self.warmup_steps:
            return (steps_done + 1) / self.warmup_steps
        return self.decay((steps_done - self.warmup_steps) / max(total - self.warmup_steps, 1))

    def decay(self, progress: float) -> float:
        """The factor as `progress` runs from 0, after the warm-up, to 1."""
        return 1.0

    def observe(self, metrics: Mapping[str, float]) -> None:
        """Sees every synced validation, in order, and sees them all again on a resume."""


@dataclass
class Linear(Schedule):
    """After the warm-up, falls in a straight line to `final` times the peak."""

    final: NotNegative = 0.0

    def decay(self, progress: float) -> float:
        return self.final + (1 - self.final) * (1 - progress)


@dataclass
class Cosine(Schedule):
    """After the warm-up, falls along half a cosine to `final` times the peak."""

    final: NotNegative = 0.0

    def decay(self, progress: float) -> float:
        return self.final + (1 - self.final) * (1 + math.cos(math.pi * progress)) / 2


@dataclass
class WarmupStableDecay(Schedule):
    """After the warm-up, stays at the peak. At the end, falls in a straight line to `final`."""

    decay_fraction: Share = 0.2  # of the steps after the warm-up
    final: NotNegative = 0.0

    def decay(self, progress: float) -> float:
        left = (1 - progress) / self.decay_fraction
        return 1.0 if left >= 1 else self.final + (1 - self.final) * left


@dataclass
class Plateau(Schedule):
    """Multiplies the rate by `cut` whenever `patience` validations in a row bring no gain."""

    monitor: str = "val/loss"
    mode: Mode = "min"
    patience: Count = 2
    min_delta: NotNegative = 0.0
    cut: Fraction = 0.5

    def __post_init__(self) -> None:
        self._patience = Patience(Goal(self.monitor, self.mode), self.patience, self.min_delta)
        self._scale = 1.0

    def decay(self, progress: float) -> float:
        return self._scale

    def observe(self, metrics: Mapping[str, float]) -> None:
        self._patience.observe(metrics)
        if self._patience.exhausted:
            self._scale *= self.cut
            self._patience.waited = 0


@dataclass
class TorchSchedule(Schedule):
    """One of torch's schedulers, with our warm-up on top. optimizers/rates.py runs it."""

    make: Callable[[Any], Any] = field(kw_only=True)  # from an optimizer to the scheduler
    monitor: str = "val/loss"  # for ReduceLROnPlateau
