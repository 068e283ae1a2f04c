"""Finds the frozen tensors that a checkpoint can do without.

A tensor is left out only if it has the very bits of a newly built task's. So a moving average is
saved, and so is what `init_from` has loaded. The checkpoint keeps a hash of each one that it lacks.
"""

import gc
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...engine import weights
from ...engine.data import Data
from ...engine.task import Task
from ...runner import sections
from ...runner.config import Config
from ...utils import activity, distributed, dtensors
from ...utils.logging.console import muted

# Bytes. Such buffers are always saved: another machine may round them otherwise.
SMALL_BUFFER = 2**20


def hashes_as_built(config: Config, data: Data) -> dict[str, str]:
    """Of a task that is built as a resume would build it: without init_from, or any batch."""

    def build_and_hash() -> dict[str, str]:
        with muted():  # a weight may be frozen later, so all of them count
            found = weights.hashes(_large_tensors(sections.task(config, data.info, sections.CPU)))
        gc.collect()
        return found

    return distributed.on_rank_zero(sections.BUILDING, build_and_hash)


@activity.slow("saving a checkpoint")
def leave_out(built: Mapping[str, str], content: dict[str, Any], task: Task) -> dict[str, Any]:
    """The checkpoint `content`, without the frozen tensors that are still as they were `built`."""
    if distributed.rank() > 0 and not dtensors.in_module(task):  # only rank 0's content is written
        return content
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
