"""Fills in what `Task.phases` has left to the task and to the config."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..utils.errors import Refused
from .schedules import Schedule
from .task import OptimizerFactory, Phase, Task


def by_prefix(task: Task, optimizer: OptimizerFactory, schedule: Schedule) -> dict[str, Phase]:
    """The task's phases, each under the prefix of its metrics."""
    given, phases = task.phases(), {}
    for number, phase in enumerate(given):
        prefix = "train/"
        if phase.name or len(given) > 1:
            prefix += f"{phase.name or f'phase{number}'}/"
        if prefix in phases:
            raise Refused(f"Two phases are named {phase.name!r}. Give each its own name.")
        phases[prefix] = replace(
            phase,
            parameters=_trainable_groups(phase.parameters),
            loss=phase.loss or task.loss,
            optimizer=phase.optimizer or optimizer,
            schedule=phase.schedule or schedule,
        )
    return phases


def _trainable_groups(parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Parameters, or groups of them, as groups without the weights that stay frozen."""
    given = list(parameters)
    if not given or not isinstance(given[0], dict):
        given = [{"params": given}]
    groups = []
    for group in given:
        wait = group.get("frozen_steps", 0)
        if type(wait) is not int or wait < 0:
            raise Refused(f'"frozen_steps" must be a whole number from 0 up, not {wait!r}.')
        listed = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        # `named_parameters()` gives pairs, and a tied weight may be listed twice.
        weights = dict.fromkeys(each[1] if isinstance(each, tuple) else each for each in listed)
        if trained := [w for w in weights if w.requires_grad or "frozen_steps" in group]:
            groups.append(group | {"params": trained})
    if not groups:
        raise Refused("A phase of this task has no parameter to train. Are they all frozen?")
    return groups
