"""Gives lazy modules their shapes, which optimizers and DDP need before the first step."""

from typing import Any

from ..utils import distributed, seeding
from . import weights
from .data import NoSamples, Plan, Split, close, what_is_left
from .task import Task

TRIES = 10  # batches


def initialise(task: Task, train: Split, plan: Plan) -> dict[str, Any]:
    """Shows `task` a training batch, and returns the tensors that got their shape from it."""
    names, batches = set(weights.lazy(task)), train.train_batches(plan, 0)
    # Eval mode comes first, so that a lazy BatchNorm keeps its initial statistics.
    for training in (False, *[True] * TRIES):
        batch = what_is_left(next(batches)[0])
        seeding.seed_all("lazy", plan.seed, device=plan.device)
        task.train(training)
        with distributed.alone():
            for phase in task.phases() if batch is not NoSamples else ():
                (phase.loss or task.loss)(batch)
        if not weights.lazy(task):
            break
    close(batches)

    names -= set(weights.lazy(task))
    tensors: dict[str, Any] = dict(task.named_parameters(remove_duplicate=False))
    tensors |= dict(task.named_buffers(remove_duplicate=False))
    return weights.split({name: tensors[name].detach().cpu() for name in names})
