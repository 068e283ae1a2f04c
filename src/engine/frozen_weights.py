"""`checkpoint.save_frozen=false`: a checkpoint leaves out what building the model gives anyway.

A tensor is left out only if it has the very bits of a newly built task's. So a moving average is
saved, and so is what `init_from` has loaded. The checkpoint keeps a hash of each one that it lacks.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from . import weights
from .task import Task

# Bytes. Such buffers are always saved: another machine may round them otherwise.
SMALL_BUFFER = 2**20


def as_built(task: Task) -> dict[str, str]:
    """The hashes of a new task's tensors. A weight may be frozen later, so all of them count."""
    return weights.hashes(_large_tensors(task))


def leave_out(content: dict[str, Any], task: Task, built: Mapping[str, str]) -> dict[str, Any]:
    """The checkpoint `content`, without the frozen tensors that are still as they were `built`."""
    saved, tensors = weights.by_name(content), _large_tensors(task)
    frozen = {k: saved[k] for k in built if k in tensors and not tensors[k].requires_grad}
    left_out = {
        name: found for name, found in weights.hashes(frozen).items() if found == built[name]
    }
    rest = {name: value for name, value in saved.items() if name not in left_out}
    return content | weights.split(rest) | {"left_out": left_out}


def _large_tensors(task: Task) -> dict[str, Tensor]:
    return {
        name: value
        for name, value in task.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor) and not is_lazy(value)
        if isinstance(value, nn.Parameter) or value.numel() * value.element_size() > SMALL_BUFFER
    }
