"""A phase is one loss with its own weights and optimizer. Most tasks have just one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..utils.errors import Refused
from ..utils.metrics import Metrics
from . import optimizers, precision
from .batch_loss import BatchLoss
from .config import TrainerConfig
from .loss_module import ParallelLoss
from .optimizers.rates import LearningRate
from .optimizers.state import OptimizerState
from .schedules import Schedule
from .task import OptimizerFactory, Phase, Task, has_own_gradients


class TrainedPhase:
    """The objects that train one `Phase`."""

    # The learner sets these two, and again whenever more weights start to train.
    weights: list[nn.Parameter]
    loss: ParallelLoss

    def __init__(
        self,
        prefix: str,
        phase: Phase,
        task: Task,
        trainer: TrainerConfig,
        total: int,
        device: torch.device,
    ) -> None:
        assert phase.loss is not None and phase.optimizer is not None and phase.schedule is not None
        self.prefix = prefix
        self.optimizer = optimizers.build(phase.optimizer, list(phase.parameters), task)
        self.optimizer_state = OptimizerState(self.optimizer, task)
        self.has_torchs_zero_grad = optimizers.is_of_torch(self.optimizer)
        self.rate = LearningRate(self.optimizer, phase.schedule, total, device)
        self.dtype = precision.dtype(trainer, device)
        # fp16 multiplies the loss by a large number, so that small gradients do not become zero.
        self.scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)
        # Weights that are in fp16 themselves can be unscaled only inside a fused optimizer.
        has_half = any(weight.dtype == torch.float16 for weight in self.optimizer_state.weights)
        self.unscales = trainer.clip_norm is not None or not has_half
        loss = torch.compile(phase.loss) if trainer.compile else phase.loss
        self.batch_loss = BatchLoss(task, loss)
        # See methods.py for these two.
        self.gradients = phase.gradients
        self.needs_closure = optimizers.needs_closure(self.optimizer)
        self.unscales &= not self.needs_closure  # its closure does that
        self.has_own_method = self.gradients is not None or self.needs_closure

    def zero_grad(self) -> None:
        if not self.has_torchs_zero_grad:
            return self.optimizer.zero_grad()
        for weight in self.optimizer_state.weights:  # the same, without its mark for the profiler
            weight.grad = None

    def named(self, metrics: Metrics) -> Metrics:
        """With the names that are logged, such as train/loss."""
        return {self.prefix + name: metric for name, metric in metrics.items()}

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer_state.state_dict(self.rate.scheduled_keys())
        return state | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.optimizer_state.load_state_dict(saved)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


def by_prefix(task: Task, optimizer: OptimizerFactory, schedule: Schedule) -> dict[str, Phase]:
    """The task's phases by the prefix of their metrics. The task and the config fill the gaps."""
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
            gradients=phase.gradients or (task.gradients if has_own_gradients(task) else None),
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
