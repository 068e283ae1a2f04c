"""State that a task keeps for its metrics. Each rank has its own, and `score` sees rank 0's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import nn

from ..utils import torch_private
from ..utils.errors import RunFailed
from . import python_state
from .task import Task


def of(task: nn.Module) -> dict[str, Any]:
    """By name: the torchmetrics objects among the submodules, and in plain lists and dicts."""
    found = dict(task.named_modules())
    for name, value in torch_private.own_values(task).items():
        for number, leaf in enumerate(torch_private.tree_leaves(value)):
            if isinstance(leaf, nn.Module):
                found |= leaf.named_modules(prefix=f"{name}[{number}]")
    return {name: module for name, module in found.items() if hasattr(module, "update_called")}


def kept_in_python(task: Task) -> dict[str, Any]:
    """Of the task itself, and of its parts without weights. Models are left out, for speed."""
    parts = [part for part in task.children() if next(part.parameters(), None) is None]
    return python_state.digests([task, *(each for part in parts for each in part.modules())], None)


def updated(task: Task) -> set[str]:
    """The torchmetrics objects that hold samples of this rank."""
    return {name for name, each in of(task).items() if each.update_called}


@contextmanager
def not_computing(task: Task, names: set[str]) -> Iterator[None]:
    """These metric objects hold samples on other ranks too, so rank 0's value would be wrong."""

    def refuse(name: str) -> NoReturn:
        raise RunFailed(
            f"score() computes the metric {name}, but each rank has updated its own copy of it, "
            "with its own samples. In loss(), return a Mean or a Sum instead."
        )

    with ExitStack() as undo:
        for name in names:
            metric = of(task)[name]
            undo.callback(setattr, metric, "compute", metric.compute)
            metric.compute = partial(refuse, name)
        yield
