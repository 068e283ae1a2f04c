"""A task with its optimizers: everything that a step changes."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import distributed, seeding
from ..utils.errors import Refused, RunFailed
from ..utils.metrics import Mean
from . import weights
from .cuda_graph import GraphedStep
from .data import Batch, Plan
from .schedules import Schedule
from .task import OptimizerFactory, Phase, Task
from .update import PhaseStep, Settings


class TrainStep:
    def __init__(
        self,
        task: Task,
        optimizer: OptimizerFactory,
        schedule: Schedule,
        total: int,
        plan: Plan,
        settings: Settings,
    ) -> None:
        self.task, self.total, self.plan = task.train(), total, plan
        distributed.broadcast([t.data for t in (*task.parameters(), *_buffers(task))])
        phases = task.phases()
        self.updates: dict[str, PhaseStep] = {}
        for number, phase in enumerate(phases):
            name = phase.name or (f"phase{number}" if len(phases) > 1 else "")
            prefix = f"train/{name}/" if name else "train/"
            if prefix in self.updates:
                raise Refused(f"Two phases are named {name!r}. Give each its own name.")
            self.updates[prefix] = PhaseStep(
                phase.loss or task.loss,
                _groups(phase),
                phase.optimizer or optimizer,
                copy.deepcopy(phase.schedule or schedule),
                plan,
                settings,
                shares_task=len(phases) > 1,
            )
        # BatchNorm does not read its statistics in training, so they can wait for `synchronize`.
        self.stateful = [
            module
            for module in task.modules()
            if distributed.connected() and not isinstance(module, nn.modules.batchnorm._NormBase)
            if _buffers(module, recurse=False)
        ]
        self._run: Callable[[list[Batch]], list[dict[str, Mean]]] = self._eager
        if settings.cuda_graph:
            capturable = all(update.capturable for update in self.updates.values())
            self._run = GraphedStep(self._eager, task, plan.device, capturable)

    def step(self, batches: list[Batch], steps_done: int) -> list[dict[str, Mean]]:
        """One update of every phase. What it draws follows from the seed, step and rank."""
        plan = self.plan
        seeding.seed_all("step", plan.seed, steps_done, plan.rank, device=plan.device)
        self.set_rates(steps_done)
        return self._run(batches)

    def set_rates(self, steps_done: int) -> None:
        for update in self.updates.values():
            update.set_rate(steps_done, self.total)

    def _eager(self, batches: list[Batch]) -> list[dict[str, Mean]]:
        logged = [
            {prefix + name: mean for name, mean in means.items()}
            for prefix, update in self.updates.items()
            for means in update(batches)
        ]
        with torch.no_grad():
            self.task.steps_done.add_(1)
            self.task.after_step()
            buffers = [b for module in self.stateful for b in _buffers(module, recurse=False)]
            distributed.broadcast(buffers)
        return logged

    def rates(self) -> dict[str, float]:
        return {f"{prefix}lr": update.rate for prefix, update in self.updates.items()}

    def synchronize(self, step: int) -> None:
        """Before weights are scored or saved: makes them equal everywhere, and checks them."""
        buffers = _buffers(self.task)
        distributed.broadcast(buffers)
        # A buffer may hold an infinity on purpose, as an attention mask does.
        checks = [weight.isfinite().all() for weight in self.task.parameters()]
        checks += [~buffer.isnan().any() for buffer in buffers if buffer.is_floating_point()]
        if distributed.all_reduce_max([not torch.stack(checks).all()])[0]:
            raise RunFailed(
                f"The weights are not finite after step {step}, and were not saved. "
                "Try a lower optimizer.lr or a trainer.clip_norm."
            )

    def state_dict(self) -> dict[str, Any]:
        phases = [update.state_dict() for update in self.updates.values()]
        return {**weights.of(self.task), "phases": phases}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        weights.restore(self.task, saved)
        for update, phase in zip(self.updates.values(), saved["phases"], strict=True):
            update.load_state_dict(copy.deepcopy(phase))  # or the optimizer keeps the file mapped


def _groups(phase: Phase) -> list[dict[str, Any]]:
    """The phase's parameter groups, without frozen weights."""
    given: list[Any] = list(phase.parameters)
    groups = given if given and isinstance(given[0], dict) else [{"params": given}]
    groups = [g | {"params": [w for w in g["params"] if w.requires_grad]} for g in groups]
    if not any(group["params"] for group in groups):
        raise Refused("A phase of this task has no parameter to train. Are they all frozen?")
    return [group for group in groups if group["params"]]


def _buffers(root: nn.Module, recurse: bool = True) -> list[Tensor]:
    """The buffers that a checkpoint holds."""
    return [
        buffer
        for module in (root.modules() if recurse else [root])
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    ]
