"""A task's tensors in a checkpoint: the model's own state dict, and the rest beside it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..utils.errors import Refused, first_few
from .task import Task

PREFIX = "model."


def of(task: Task) -> dict[str, dict[str, Any]]:
    state = task.state_dict()
    return {
        "model": {k.removeprefix(PREFIX): v for k, v in state.items() if k.startswith(PREFIX)},
        "task": {k: v for k, v in state.items() if not k.startswith(PREFIX)},
    }


def restore(task: Task, saved: Mapping[str, Any]) -> None:
    state = {PREFIX + name: value for name, value in saved["model"].items()} | saved["task"]
    if problems := misfits(task.state_dict(), state):
        listed = first_few(list(problems.values()))
        raise Refused(f"The checkpoint does not fit the model that this code builds:{listed}")
    task.load_state_dict(state)
    task.steps_done.fill_(saved["step"])


def misfits(wanted: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """Each name that cannot be loaded, with a line that says why."""
    problems = {name: f"{name} is not in this model" for name in saved if name not in wanted}
    for name, value in wanted.items():
        if name not in saved:
            problems[name] = f"{name} is not in the checkpoint"
        elif isinstance(value, Tensor) and value.shape != saved[name].shape:
            shapes = f"{list(saved[name].shape)} in the checkpoint, {list(value.shape)} here"
            problems[name] = f"{name} is {shapes}"
    return problems
