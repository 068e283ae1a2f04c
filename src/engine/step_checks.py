"""Checks around the step, so that nothing that a task does is ignored in silence."""

from collections.abc import Sequence

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from ..utils import torch_private
from ..utils.errors import Refused, RunFailed, first_few
from ..utils.logging.console import warn
from ..utils.objects import storable
from ..utils.objects.snapshot import Snapshot
from . import optimizers
from .freezing import HOW_TO_THAW, Freezing
from .optimizers.state import OptimizerState
from .task import Task


class StepChecks:
    def __init__(self, task: Task, freezing: Freezing, states: Sequence[OptimizerState]) -> None:
        self.task, self.freezing, self.states = task, freezing, states
        self.optimizers = [part for each in states for part in optimizers.parts(each.optimizer)]
        self.group_counts = self._count_groups()
        self.parameter_names = self._parameter_names()
        self.steps = 0  # of this launch
        self._check_state()

    def after_step(self, step: int) -> None:
        self.steps += 1
        self.freezing.check(step)
        if self._count_groups() != self.group_counts:
            raise RunFailed(
                f"The task added parameters to an optimizer in step {step}. They would be neither "
                f"synced nor resumed. {HOW_TO_THAW}"
            )
        if any(map(torch_private.has_scheduler, self.optimizers)):
            raise _own_scheduler()
        if self.steps == 1:  # it gives the optimizers their state
            self._check_state()

    def before_save(self) -> None:
        names = self._parameter_names()
        if changed := sorted(names ^ self.parameter_names):
            self.parameter_names = names
            warn(
                "These parameters were added or taken away in training. A resume and eval.py build "
                f"the model anew, and will find that it does not fit:{first_few(changed, 3)}"
            )

    def _parameter_names(self) -> set[str]:
        """torch's pruning adds `_orig`, and a checkpoint of that does open."""
        return {name.removesuffix("_orig") for name, _ in self.task.named_parameters()}

    def _count_groups(self) -> list[int]:
        return [len(optimizer.param_groups) for optimizer in self.optimizers]

    def _check_state(self) -> None:
        """Refuses now what would spoil a checkpoint later."""
        trained = {weight for state in self.states for weight in state.weights}
        for value in Snapshot.of(self.task, remember=lambda _: "").objects.values():
            if isinstance(value, LRScheduler) and _holds_any(value.optimizer, trained):
                raise _own_scheduler()
        storable.pack(self.task.state_dict())
        for state in self.states:
            storable.pack(state.state_dict(), "The optimizer's state")


def _holds_any(optimizer: Optimizer, weights: set) -> bool:
    return any(weight in weights for group in optimizer.param_groups for weight in group["params"])


def _own_scheduler() -> Refused:
    return Refused(
        "The task has a learning-rate scheduler of its own, which would not be resumed. Let the "
        "engine step it: name it in schedule._target_, or give Phase(schedule=...) a function that "
        "makes it from the optimizer."
    )
