"""torchmetrics objects that a loss updates. Each rank has its own, and `score` sees rank 0's."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

from torch import nn

from ..utils import distributed
from ..utils.errors import RunFailed
from ..utils.objects.snapshot import Snapshot, fingerprint
from .task import Task


def is_metric(value: Any) -> bool:
    return isinstance(value, nn.Module) and hasattr(value, "update_called")


@contextmanager
def not_computing_partial_ones(task: Task) -> Iterator[None]:
    """Every rank enters this. A metric whose state differs by rank would give a wrong value."""
    if not distributed.connected():
        yield
        return
    objects = Snapshot.of(task, remember=lambda _: "").objects
    metrics = {path: each for path, each in objects.items() if is_metric(each)}
    ranks = distributed.all_gather_object(
        {path: fingerprint(metric.metric_state) for path, metric in metrics.items()}
    )
    with ExitStack() as undo:
        for path, metric in metrics.items():
            if len({states.get(path) for states in ranks}) > 1:
                undo.callback(setattr, metric, "compute", metric.compute)
                metric.compute = partial(_refuse, path.removeprefix("task."))
        yield


def _refuse(name: str) -> NoReturn:
    raise RunFailed(
        f"score() computes the metric {name}, but each rank has updated its own copy of it, "
        "with its own samples. In loss(), return a Mean or a Sum instead."
    )
