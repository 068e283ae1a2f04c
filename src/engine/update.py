"""One phase of a step: forward, backward, one gradient sync, and the optimizer."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import distributed
from ..utils.metrics import Mean
from .data import Batch, Plan
from .objective import LossModule, as_means, check_synced, wrap
from .schedules import Schedule
from .task import Loss, OptimizerFactory

TINY = 1e-12  # in place of a count of zero, which gives a gradient of zero


@dataclass(frozen=True)
class Settings:
    dtype: torch.dtype = torch.float32
    clip_norm: float | None = None
    compile: bool = False
    cuda_graph: bool = False
    find_unused_parameters: bool = False


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)  # a graph cannot hold the cache


class PhaseStep:
    def __init__(
        self,
        loss: Callable[[Batch], Loss],
        groups: list[dict[str, Any]],
        optimizer: OptimizerFactory,
        schedule: Schedule,
        plan: Plan,
        settings: Settings,
        shares_task: bool,
    ) -> None:
        self.schedule, self.settings, self.device = schedule, settings, plan.device
        self.weights = [weight for group in groups for weight in group["params"]]
        self.optimizer = _fastest(optimizer, groups, plan.device)
        self.base_rates = [g["lr"] * g.get("lr_scale", 1) for g in self.optimizer.param_groups]
        self.rate = self.base_rates[0]
        options = self.optimizer.defaults
        self.capturable = bool(options.get("fused") or options.get("capturable"))
        if self.capturable and plan.device.type == "cuda":
            for group in self.optimizer.param_groups:
                group["lr"] = torch.tensor(group["lr"], device=plan.device)

        self.scaler = torch.GradScaler(plan.device.type, enabled=settings.dtype == torch.float16)
        self.loss = torch.compile(loss) if settings.compile else loss
        self.objective = LossModule(self.loss, self.weights, self.scaler.scale, plan)
        self.ddp = None
        if distributed.connected():
            self.ddp = wrap(self.objective, settings.find_unused_parameters)
        self.counted = self.ddp is not None or plan.accumulate > 1 or self.scaler.is_enabled()
        # With several phases, one phase's loss must leave no gradient on another's weights.
        self.inputs = list(self.objective.parameters()) if shares_task else None

    def set_rate(self, steps_done: int, total: int) -> None:
        factor = self.schedule.factor(steps_done, total)
        self.rate = self.base_rates[0] * factor
        for group, base in zip(self.optimizer.param_groups, self.base_rates, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(base * factor)
            else:
                group["lr"] = base * factor

    def __call__(self, batches: list[Batch]) -> list[dict[str, Mean]]:
        for weight in (*self.weights, self.objective.counter):
            weight.grad = None
        logged = []
        for batch in batches[:-1]:
            with self.ddp.no_sync() if self.ddp else nullcontext():
                logged.append(self._backward(batch))
        logged.append(self._backward(batches[-1]))
        if self.ddp:
            check_synced(self.ddp)

        if (count := self.objective.counter.grad) is not None:
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            torch._foreach_div_(gradients, count.clamp_min(TINY))
        if self.settings.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            norm = nn.utils.clip_grad_norm_(self.weights, self.settings.clip_norm)
            logged.append({"grad_norm": Mean(norm, 1)})
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return logged

    def _backward(self, batch: Batch) -> dict[str, Mean]:
        with autocast(self.device, self.settings.dtype):
            if self.counted:
                value, means = (self.ddp or self.objective)(batch)
            else:  # this batch is the global one, so its count is already known
                means = as_means(self.loss(batch))
                total, count = means["loss"].total, means["loss"].count
                if isinstance(count, Tensor):
                    value = total / count.detach().clamp_min(TINY)
                else:
                    value = total / max(count, TINY)
        value.backward(inputs=self.inputs)
        return {name: mean.detach() for name, mean in means.items()}

    def state_dict(self) -> dict[str, Any]:
        """Holds no hyperparameter: those come from the config, so a resume can change them."""
        state = self.optimizer.state_dict()["state"]
        return {"optimizer": state, "scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        groups = self.optimizer.state_dict()["param_groups"]
        self.optimizer.load_state_dict({"state": saved["optimizer"], "param_groups": groups})
        _give_momentum_a_start(self.optimizer)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


def _fastest(factory: OptimizerFactory, groups: list[dict], device: torch.device) -> Any:
    """The optimizer, fused and fit for a CUDA graph where it offers that."""
    offered = inspect.signature(factory).parameters
    chosen = getattr(factory, "keywords", {})
    wishes = {"fused": "foreach" not in chosen, "capturable": device.type == "cuda"}
    extra = {key: True for key, wish in wishes.items() if wish and key in offered.keys() - chosen}
    optimizer = factory(groups, **extra)
    _give_momentum_a_start(optimizer)
    return optimizer


def _give_momentum_a_start(optimizer: torch.optim.Optimizer) -> None:
    """Fused SGD leaves garbage in its momentum if loss scaling skips its first step."""
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            for weight in group["params"] if group["momentum"] else ():
                optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
