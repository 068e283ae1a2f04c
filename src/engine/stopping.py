"""When a run ends. Every decision comes from values that all ranks share."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass

from ..utils import distributed, signals
from ..utils.errors import RunFailed

POLL_SECONDS = 1.0
POLL_STEPS = 100  # at most, in case steps suddenly get slower


@dataclass(frozen=True)
class Goal:
    """A metric, and whether it should be low or high."""

    monitor: str
    mode: str  # "min" or "max"

    def cost(self, metrics: Mapping[str, float]) -> float:
        """Lower is better. A value that is missing or not finite is the worst."""
        value = metrics.get(self.monitor, math.nan)
        if not math.isfinite(value):
            return math.inf
        return value if self.mode == "min" else -value


@dataclass
class Patience:
    """Early stopping: it runs out after `limit` validations without a gain above `min_delta`."""

    goal: Goal
    limit: int
    min_delta: float = 0.0
    best: float = math.inf
    waited: int = 0

    def observe(self, metrics: Mapping[str, float]) -> None:
        cost = self.goal.cost(metrics)
        if cost < self.best - self.min_delta:
            self.best, self.waited = cost, 0
        else:
            self.waited += 1

    @property
    def exhausted(self) -> bool:
        return self.waited >= self.limit


@dataclass(frozen=True)
class StopDecision:
    """What the ranks have agreed on."""

    signal: int
    out_of_time: bool
    save_by_clock: bool

    @property
    def stop(self) -> bool:
        return bool(self.signal) or self.out_of_time


class StopSync:
    """Lets the ranks compare signals, `max_time` and losses about once a second.

    A signal may reach only one rank, and clocks differ. So no rank acts on what it sees itself:
    each reports it here, and all act on the shared result at the same step.
    """

    def __init__(self, step: int, deadline: float, save_interval: float) -> None:
        self.deadline, self.save_interval = deadline, save_interval
        self.first_step = self.last_step = step
        self.next_step = step + 1
        self.last_time = self.last_save = time.monotonic()
        self.stride = 1

    def is_due(self, step: int) -> bool:
        return step >= self.next_step

    def wants_stop(self, step: int) -> bool:
        """This rank's own view, to leave a validation early. `agree` has the last word."""
        return bool(signals.stop.number) or self._out_of_time(step)

    def _out_of_time(self, step: int) -> bool:
        # Every launch gets something done, however short trainer.max_time is.
        return step > self.first_step and time.monotonic() >= self.deadline

    def agree(self, step: int, first_bad_step: float = math.inf) -> StopDecision:
        """A collective. One all-reduce takes the maximum of each entry, so any rank's yes wins."""
        now = time.monotonic()
        own = [
            signals.stop.number,
            self._out_of_time(step),
            now - self.last_save >= self.save_interval,
            -first_bad_step,  # negated, so that the earliest is the maximum
            (now - self.last_time) / max(step - self.last_step, 1),
        ]
        number, out_of_time, save, bad_step, step_seconds = distributed.all_reduce_max(own)
        if math.isfinite(bad_step):
            rank = distributed.all_gather_object(first_bad_step).index(-bad_step)
            raise RunFailed(
                f"The loss is not finite at step {-bad_step:.0f}, on rank {rank}. "
                "Nothing was saved after it. Try a lower optimizer.lr, or set trainer.clip_norm. "
                "The extra `skipping` can pass over a bad batch."
            )
        # The next time is counted in steps, from the slowest rank's speed, so all ranks agree.
        if step > self.last_step:
            fitting = int(POLL_SECONDS / max(step_seconds, 1e-9))
            self.stride = max(1, min(fitting, 2 * self.stride, POLL_STEPS))
        self.last_step, self.last_time, self.next_step = step, now, step + self.stride
        return StopDecision(int(number), bool(out_of_time), bool(save))

    def saved(self) -> None:
        self.last_save = time.monotonic()
