"""Which parameters train at which step.

The optimizers and DDP get their parameters once. So a parameter group that is to start later must
say so, with `"frozen_steps": N`. Thawing by hand would have no effect, and is an error.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn

from ..utils.errors import Refused, RunFailed, first_few
from . import modes
from .task import Task

HOW_TO_THAW = (
    'In phases(), put them in a group of their own: {"params": ..., "frozen_steps": N}. '
    "The engine then thaws them after step N."
)


class Freezing:
    def __init__(self, task: Task, groups: Sequence[dict[str, Any]], steps_done: int) -> None:
        """`groups` are those of all phases."""
        self.task = task
        self.names: dict[Any, str] = {weight: name for name, weight in task.named_parameters()}
        task.zero_grad()  # building the model may have left some
        listed = {weight for group in groups for weight in group["params"]}
        if strangers := listed - self.names.keys():
            raise Refused(
                f"phases() lists {len(strangers)} tensors that are no parameters of the task, so "
                "they would not be saved. Make each an nn.Parameter of the task or of a module."
            )
        self.left_out = [w for w in self.names if not w.requires_grad and w not in listed]

        self.thaws: dict[int, list[nn.Parameter]] = {}  # by the number of steps done
        for group in groups:
            if "frozen_steps" in group:
                waits = group["frozen_steps"] >= max(steps_done, 1)
                for weight in group["params"]:
                    weight.requires_grad_(not waits)
                if waits:
                    self.thaws.setdefault(group["frozen_steps"], []).extend(group["params"])
        self._settle()

    @contextmanager
    def thawing(self, steps_done: int) -> Iterator[None]:
        """Inside, all is as in a run that starts here. What was done by hand comes back after."""
        by_hand = self.state_dict()
        for weight in self.names:
            weight.requires_grad_(weight not in self.frozen)
        self._set_modes(self.modes)
        for weight in self.thaws.pop(steps_done):
            weight.requires_grad_(True)
        self._settle()
        yield
        self.load_state_dict(by_hand)

    def _settle(self) -> None:
        modes.set_training(self.task)
        self.frozen = dict.fromkeys(self.left_out)
        for waiting in self.thaws.values():
            self.frozen |= dict.fromkeys(waiting)
        self.modes = {name: module.training for name, module in self.task.named_modules()}

    def check(self, step: int) -> None:
        if thawed := [self.names[w] for w in self.frozen if w.requires_grad or w.grad is not None]:
            raise RunFailed(
                f"These parameters were thawed by step {step}, but no optimizer trains them, "
                f"since they were frozen at the start:{first_few(thawed, 5)}\n{HOW_TO_THAW}"
            )

    def state_dict(self) -> dict[str, Any]:
        """What the task has frozen, or switched to another mode, by hand."""
        modules = self.task.named_modules()
        frozen = (w for w in self.names if not w.requires_grad and w not in self.frozen)
        return {
            "frozen": [self.names[weight] for weight in frozen],
            "modes": {n: m.training for n, m in modules if m.training != self.modes.get(n)},
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for weight, name in self.names.items():
            if name in saved["frozen"]:
                weight.requires_grad_(False)
        self._set_modes(self.modes | saved["modes"])

    def _set_modes(self, wanted: Mapping[str, bool]) -> None:
        modes.restore((m, wanted.get(name, m.training)) for name, m in self.task.named_modules())
