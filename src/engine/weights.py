"""A task's tensors in a checkpoint: the model's own state dict, and the rest beside it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..utils import torch_private
from ..utils.errors import Refused, first_few
from .task import Task

PREFIX = "model."


def buffers(task: Task) -> list[Tensor]:
    """The buffers that a checkpoint holds."""
    return [b for module in task.modules() for b in torch_private.persistent_buffers(module)]


def are_finite(task: Task) -> bool:
    checks = [weight.isfinite().all() for weight in task.parameters()]
    # A buffer may hold an infinity on purpose, as an attention mask does.
    checks += [~buffer.isnan().any() for buffer in buffers(task) if buffer.is_floating_point()]
    return bool(torch.stack(checks).all())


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
