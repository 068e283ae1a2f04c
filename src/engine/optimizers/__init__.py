"""Building an optimizer, setting its learning rate, and saving its state."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...utils.errors import Refused
from ..task import OptimizerFactory


def trainable_groups(parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Parameters, or groups of them, as groups without frozen weights."""
    groups = list(parameters)
    if not groups or not isinstance(groups[0], dict):
        groups = [{"params": groups}]
    groups = [g | {"params": [w for w in g["params"] if w.requires_grad]} for g in groups]
    if not any(group["params"] for group in groups):
        raise Refused("A phase of this task has no parameter to train. Are they all frozen?")
    return [group for group in groups if group["params"]]


def build(factory: OptimizerFactory, groups: list[dict], device: torch.device) -> Optimizer:
    """The optimizer: fused and fit for a CUDA graph, where it offers that and the config allows."""
    chosen = getattr(factory, "keywords", {})
    left_open = inspect.signature(factory).parameters.keys() - chosen
    extra = {}
    if "fused" in left_open and "foreach" not in chosen:
        extra["fused"] = True
    if "capturable" in left_open and can_have_graph(device):
        extra["capturable"] = True
    optimizer = factory(groups, **extra)
    _start_momentum_at_zero(optimizer)
    return optimizer


def can_have_graph(device: torch.device) -> bool:
    """On such a device an eager step is set up like a captured one, so both give the same bits."""
    return device.type == "cuda"


def is_capturable(optimizer: Optimizer) -> bool:
    return bool(optimizer.defaults.get("fused") or optimizer.defaults.get("capturable"))


class LearningRate:
    """Sets each parameter group's rate to a multiple of the rate that it began with."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self.optimizer = optimizer
        self.peaks = [group["lr"] * group.get("lr_scale", 1) for group in optimizer.param_groups]
        self.value = self.peaks[0]  # the first group's, for the log
        if can_have_graph(device) and is_capturable(optimizer):
            # A graph would replay a Python number as it was recorded. It reads a tensor anew.
            for group in optimizer.param_groups:
                group["lr"] = torch.tensor(group["lr"], device=device)

    def scale(self, factor: float) -> None:
        self.value = self.peaks[0] * factor
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(peak * factor)
            else:
                group["lr"] = peak * factor


def state_of(optimizer: Optimizer) -> dict[int, Any]:
    """Holds no hyperparameter: those come from the config, so a resume can change them."""
    return optimizer.state_dict()["state"]


def restore(optimizer: Optimizer, state: dict[int, Any]) -> None:
    groups = optimizer.state_dict()["param_groups"]
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    _start_momentum_at_zero(optimizer)


def _start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Fused SGD leaves garbage in its momentum if loss scaling skips its first step."""
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            for weight in group["params"] if group["momentum"] else ():
                optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
