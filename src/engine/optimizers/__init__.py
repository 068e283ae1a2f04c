"""Building a phase's optimizer. rates.py sets its learning rate, and state.py saves it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...utils import devices, torch_private
from ...utils.dtensors import in_module, is_dtensor
from ...utils.errors import Refused
from ..task import OptimizerFactory, Task
from ..weights import with_sparse_gradients

Group = dict[str, Any]


def build(factory: OptimizerFactory, groups: list[Group], task: Task) -> Optimizer:
    """The optimizer of `groups`. A group may name a factory of its own, under "optimizer"."""
    by_factory: dict[OptimizerFactory, list[Group]] = {}
    for group in groups:
        options = {k: v for k, v in group.items() if k not in ("optimizer", "frozen_steps")}
        by_factory.setdefault(group.get("optimizer") or factory, []).append(options)
    built = [_build_one(each, own_groups, task) for each, own_groups in by_factory.items()]
    if len(built) > 1 and any(map(needs_closure, built)):
        raise Refused("An optimizer that needs a closure cannot share a phase. Give it its own.")
    return built[0] if len(built) == 1 else Combined(built)


def follow_new_dtypes(
    optimizers: Sequence[Optimizer], names: Mapping[Any, str], saved: Mapping[str, Any]
) -> None:
    """If a resumed weight has another dtype than it was saved in, its state gets that too."""
    states = (each for o in optimizers for part in parts(o) for each in part.state.items())
    for weight, state in states:
        old = getattr(saved.get(names.get(weight, "")), "dtype", None)
        if old is not None and old != weight.dtype:
            alike = (
                k for k, v in state.items() if k != "step" and getattr(v, "dtype", None) == old
            )
            state.update({key: state[key].to(weight.dtype) for key in alike})


def _build_one(factory: OptimizerFactory, groups: list[Group], task: Task) -> Optimizer:
    """Fused and fit for a CUDA graph, where the optimizer, the config and the weights allow it."""
    weights = [weight for group in groups for weight in group["params"]]
    chosen = {**getattr(factory, "keywords", {})}
    for group in groups:
        chosen |= group
    arguments = inspect.signature(factory).parameters
    left_open = arguments.keys() - getattr(factory, "keywords", {})
    extra: dict[str, Any] = {}
    if "fused" in left_open and _can_fuse(factory, chosen, weights, task):
        extra["fused"] = True
    if "capturable" in left_open and can_have_graph(weights[0].device) and not in_module(task):
        extra["capturable"] = True
    if "task" in left_open and arguments["task"].default is inspect.Parameter.empty:
        extra["task"] = task
    optimizer = factory(groups, **extra)
    _start_momentum_at_zero(optimizer)
    if _has_modes(optimizer):
        optimizer.train()  # type: ignore[attr-defined]
    return optimizer


def _can_fuse(factory: Any, chosen: dict[str, Any], weights: list[Tensor], task: Task) -> bool:
    if "foreach" in chosen or chosen.get("differentiable"):
        return False
    if chosen.get("dampening"):  # see `_start_momentum_at_zero`
        return False
    kind = getattr(factory, "func", factory)
    if kind is torch.optim.Adagrad and not weights[0].is_cpu:
        return False  # not in every version of torch
    if in_module(task) and kind not in (torch.optim.Adam, torch.optim.AdamW):
        return False  # only these two fused kernels take shards
    sparse = with_sparse_gradients(task)
    return all(
        (type(weight) is nn.Parameter or is_dtensor(weight))
        and weight.is_floating_point()
        and weight not in sparse
        and (weight.is_contiguous() or _is_channels_last(weight))
        for weight in weights
    )


def _is_channels_last(weight: Tensor) -> bool:
    return weight.ndim > 3 and weight.movedim(1, -1).is_contiguous()


def _start_momentum_at_zero(optimizer: Optimizer) -> None:
    """Fused SGD leaves garbage in its momentum if it skips its first step.

    Without dampening, a start at zero gives the same result as no start.
    """
    if isinstance(optimizer, torch.optim.SGD):
        for group in optimizer.param_groups:
            for weight in group["params"] if group["momentum"] and group["fused"] else ():
                optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))


def can_have_graph(device: torch.device) -> bool:
    """On such a device an eager step is set up like a captured one, so both give the same bits."""
    return devices.has_streams(device)


def is_capturable(optimizer: Optimizer) -> bool:
    options = [getattr(part, "defaults", {}) for part in parts(optimizer)]
    return all(each.get("fused") or each.get("capturable") for each in options)


def needs_closure(optimizer: Optimizer) -> bool:
    """As LBFGS does, to compute the loss several times in a step."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def may_draw(optimizer: Optimizer) -> bool:
    """Whether its step may use random numbers. torch's own do not, unless they have hooks."""
    return any(not is_of_torch(p) or torch_private.has_step_hooks(p) for p in parts(optimizer))


def is_of_torch(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim")


def _has_modes(optimizer: Optimizer) -> bool:
    return hasattr(optimizer, "train") and hasattr(optimizer, "eval")


@contextmanager
def evaluation_weights(optimizers: Sequence[Optimizer]) -> Iterator[dict[Tensor, Tensor]]:
    """Inside, optimizers with an eval mode, such as schedule-free ones, are in it.

    Their `eval()` and `train()` move the weights there and back, but not to the same bits. So the
    training weights come back from a copy, which is also what this yields.
    """
    switched: list[Any] = [p for each in optimizers for p in parts(each) if _has_modes(p)]
    groups = [group for optimizer in switched for group in optimizer.param_groups]
    copies = {weight: weight.detach().clone() for group in groups for weight in group["params"]}
    for optimizer in switched:
        optimizer.eval()
    yield copies
    for optimizer in switched:
        optimizer.train()
    for weight, copy in copies.items():
        weight.detach().copy_(copy)


def parts(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


class Combined(Optimizer):
    """Several optimizers, each with its own weights, that step on one backward pass."""

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self.parts = [part for optimizer in optimizers for part in parts(optimizer)]
        # The very same dicts, so that a rate that is set here reaches its optimizer.
        groups = [group for part in self.parts for group in part.param_groups]
        super().__init__(groups, {"lr": groups[0].get("lr")})

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()
