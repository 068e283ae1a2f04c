"""Sets the learning rate for each step, from a `Schedule` or from one of torch's schedulers."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from ...utils import dtensors, torch_private
from ...utils.errors import Refused, RunFailed
from .. import optimizers
from ..schedules import Schedule, TorchSchedule
from ..task import SchedulerFactory

Settings = list[dict[str, Any]]  # for each parameter group: "lr", and whatever else is scheduled


class LearningRate:
    """The rate is a function of the step and of past validations, so nothing is saved.

    Under `schedule=constant` it is not written after the warm-up, so the optimizer or the task may
    set it themselves.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        schedule: Schedule | SchedulerFactory,
        total: int,
        device: torch.device,
    ) -> None:
        self.groups, self.total = optimizer.param_groups, total
        if not isinstance(schedule, Schedule):
            schedule = TorchSchedule(make=schedule)
        elif not isinstance(schedule, TorchSchedule):
            schedule = copy.deepcopy(schedule)  # it may have state, and phases may share it
        self.schedule = schedule

        if any(group.get("lr") is None for group in self.groups):
            if type(schedule) is not Schedule or schedule.warmup_steps:
                name = type(optimizer).__name__
                raise Refused(f"{name} has no learning rate to schedule. Set schedule=constant.")
            self.groups = []
        self.scheduler = None
        if isinstance(schedule, TorchSchedule):
            self.scheduler = SchedulerRun(schedule, optimizer, total)
        for group in self.groups:
            group["lr"] = float(group["lr"]) * group.get("lr_scale", 1)
        self.written: Settings = [{"lr": group["lr"]} for group in self.groups]
        self.peaks = [group["lr"] for group in self.groups]

        is_sharded = any(dtensors.is_dtensor(w) for group in self.groups for w in group["params"])
        if (
            optimizers.can_have_graph(device)
            and optimizers.is_capturable(optimizer)
            and not is_sharded
        ):
            # A graph would replay a Python number as it was recorded. It reads a tensor anew.
            for group in self.groups:
                group["lr"] = torch.tensor(group["lr"], device=device)
        self.marks = [_mark(group["lr"]) for group in self.groups]

    @property
    def value(self) -> float | None:
        """The first group's rate, for the log."""
        if not self.groups:
            return None
        return float(self.groups[0]["lr"]) if self._set_elsewhere() else self.written[0]["lr"]

    def observe(self, metrics: Mapping[str, float]) -> None:
        (self.scheduler or self.schedule).observe(metrics)

    def set(self, steps_done: int) -> None:
        factor = self.schedule.factor(steps_done, self.total)
        if self.scheduler is None:
            wanted = [{"lr": peak * factor} for peak in self.peaks]
        else:
            wanted = self.scheduler.at(steps_done)
            for settings, group in zip(wanted, self.groups, strict=True):
                settings["lr"] *= factor * group.get("lr_scale", 1)
        if wanted == self.written and type(self.schedule) is Schedule:
            return
        if self._set_elsewhere():
            raise RunFailed(
                f"The task or the optimizer changed the learning rate by step {steps_done}, and "
                "the schedule would overwrite that. Set schedule=constant, with no warm-up."
            )
        for group, settings in zip(self.groups, wanted, strict=True):
            for key, value in settings.items():
                if isinstance(group.get(key), Tensor):
                    group[key].fill_(value)
                else:
                    group[key] = value
        self.written, self.marks = wanted, [_mark(group["lr"]) for group in self.groups]

    def scheduled_keys(self) -> frozenset[str]:
        """The keys of a parameter group that hold what this class wrote."""
        keys = frozenset(self.scheduler.keys if self.scheduler else ["lr"])
        return keys - {"lr"} if self._set_elsewhere() else keys

    def _set_elsewhere(self) -> bool:
        return [_mark(group["lr"]) for group in self.groups] != self.marks


def _mark(rate: Any) -> Any:
    """Changes when the rate does. Reading a tensor's value would wait for the GPU."""
    return (id(rate), torch_private.times_changed(rate)) if isinstance(rate, Tensor) else rate


class SchedulerRun:
    """Runs one of torch's schedulers on a stand-in for the optimizer.

    The stand-in holds Python numbers, so its rates are torch's own, to the bit. A resumed run steps
    a new scheduler up to where it was.
    """

    def __init__(self, schedule: TorchSchedule, optimizer: Optimizer, total: int) -> None:
        groups: Settings = [
            group | {"params": [], "lr": float(group["lr"])} for group in optimizer.param_groups
        ]
        self.initial = [dict(group) for group in groups]
        self.stand_in = _StandIn(groups, dict(getattr(optimizer, "defaults", {})))
        self.scheduler, self.monitor = schedule.make(self.stand_in), schedule.monitor
        self.name, self.steps = type(self.scheduler).__name__, 0
        self.keys = {"lr"}  # some schedulers change the momentum too
        if not isinstance(self.scheduler, LRScheduler):
            raise Refused(f"The schedule must be a Schedule or an LRScheduler, not a {self.name}.")
        if (planned := getattr(self.scheduler, "total_steps", total)) < total:
            raise Refused(
                f"{self.name} ends after {planned} steps, and the run has {total}. "
                "Leave its length out of the config: it then gets the run's."
            )
        self.follows_validation = isinstance(self.scheduler, ReduceLROnPlateau)
        self.stand_in.step()  # or torch warns that the scheduler came first

    def observe(self, metrics: Mapping[str, float]) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(metrics.get(self.monitor, float("nan")))

    def at(self, steps_done: int) -> Settings:
        while self.steps < steps_done and not self.follows_validation:
            self.scheduler.step()
            self.steps += 1
        groups = self.stand_in.param_groups
        for group, initial in zip(groups, self.initial, strict=True):
            self.keys |= {key for key, value in initial.items() if group[key] is not value}
        self.keys.discard("params")
        return [{key: group[key] for key in self.keys if key in group} for group in groups]


class _StandIn(Optimizer):
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass
