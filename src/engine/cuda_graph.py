"""Replays the whole step as one CUDA graph.

The first steps of a launch run eagerly. They are real steps, so nothing has to be undone, and
they show whether the task does anything that a replay would silently leave out.
"""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..utils import distributed, seeding
from ..utils.errors import RunFailed, first_line
from ..utils.logging.console import say
from ..utils.metrics import Mean
from . import python_state
from .data import Batch

Logged = list[dict[str, Mean]]
Step = Callable[[list[Batch]], Logged]


class GraphedStep:
    def __init__(self, eager: Step, task: nn.Module, device: torch.device, capturable: bool):
        self.eager, self.task, self.device = eager, task, device
        self.obstacle = "" if capturable else "its optimizer is neither fused nor capturable"
        # DDP reads timers back from the GPU during its first ten passes.
        self.warmup_left = 11 if distributed.connected() else 3
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batches: list[Batch]) -> Logged:
        if self.warmup_left > 0:
            self.warmup_left -= 1
            return self.eager(batches) if self.warmup_left else self._rehearse(batches)
        leaves, layout = tree_flatten(batches)
        if self.graph is None or _form(leaves, layout) != self.form:
            return self.eager(batches)
        for static, leaf in zip(self.inputs, leaves, strict=True):
            if isinstance(leaf, Tensor):
                static.copy_(leaf)
        self.graph.replay()
        return [{name: _copy(mean) for name, mean in means.items()} for means in self.outputs]

    def _rehearse(self, batches: list[Batch]) -> Logged:
        """One more eager step, watched; then the capture, if every rank can do it."""
        before = self._host_state()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                logged = self.eager(batches)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        after = self._host_state()
        found = [self.obstacle]
        for warning in caught:
            if "called a synchronizing" in str(warning.message):
                line = f"{Path(warning.filename).name}:{warning.lineno}"
                found.append(f"it waits for the GPU at {line}")
        found += [change for change, value in after.items() if before.get(change) != value]
        if any(isinstance(x, Tensor) and not x.is_cuda for x in tree_flatten(batches)[0]):
            found.append("its batch holds a tensor on the CPU")

        obstacles = [each for rank in distributed.all_gather_object(found) for each in rank if each]
        obstacle = obstacles[0] if obstacles else self._capture(batches)
        if obstacle:
            say(f"The step runs eagerly, not as a CUDA graph, because {obstacle}.")
        else:
            say("The step now replays as one CUDA graph.")
        return logged

    def _host_state(self) -> dict[str, Any]:
        """What a replay would not advance, each under the sentence that says so."""
        attributes = python_state.digests(self.task, self.device)
        return {
            "it draws random numbers on the CPU": seeding.host_state(),
            "gather() exchanges sizes on the CPU": distributed.groups.gathers,
            **{f"it changes {name} in Python": value for name, value in attributes.items()},
        }

    def _capture(self, batches: list[Batch]) -> str:
        """Records the step without running it. Returns what went wrong, if anything."""
        leaves, layout = tree_flatten(batches)
        self.form = _form(leaves, layout)
        self.inputs = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        try:
            # Other threads, such as the loader's, may use CUDA meanwhile.
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                self.outputs = self.eager(tree_unflatten(self.inputs, layout))
        except RuntimeError as error:
            cause = first_line(error.__context__ or error)
            if distributed.connected():  # DDP was left in the middle of a pass
                raise RunFailed(
                    f"Set trainer.cuda_graph=false: the capture failed ({cause})."
                ) from error
            with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=stream):
                torch.zeros(1, device=stream.device)  # takes the generator out of capture mode
            return f"the capture failed ({cause})"
        self.graph = graph
        return ""


def _form(leaves: list[Any], layout: Any) -> tuple:
    """What must be equal for a batch to fit the graph."""
    return layout, [
        (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else _plain(leaf) for leaf in leaves
    ]


def _plain(leaf: Any) -> Any:
    return leaf if leaf is None or isinstance(leaf, int | float | str) else object()


def _copy(mean: Mean) -> Mean:
    """The next replay overwrites the graph's own outputs."""
    count = mean.count.clone() if isinstance(mean.count, Tensor) else mean.count
    return Mean(mean.total.clone(), count)
