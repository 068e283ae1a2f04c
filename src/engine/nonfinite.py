"""`trainer.skip_nonfinite`: undoes a step whose loss or gradient is not finite, on all ranks.

The verdict is a tensor, `bad`, and stays on the device. A fused optimizer takes it as `found_inf`,
and skips its own update. Whatever else a step changes is copied before, and put back with
`torch.where`. So no step waits for the GPU, and the step can still be a CUDA graph.
"""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW

from ..utils import distributed, dtensors, torch_private
from ..utils.metrics import SKIPPED, Metrics, Sum
from . import optimizers, python_state
from .task import Task, has_after_step
from .weights import can_be_overwritten, values_of

if TYPE_CHECKING:
    from .step import PhaseStep

_HOLDERS = (Tensor, list, dict)


class NonFiniteGuard:
    def __init__(self, task: Task, phases: Sequence["PhaseStep"], device: torch.device) -> None:
        self.task, self.phases, self.device = task, phases, device
        self.bad = torch.zeros((), device=device)  # 1 or 0, and the same on all ranks
        self.loss_scales = []
        for phase in phases:
            self.loss_scales += torch_private.loss_scale_state(phase.scaler, device)
            if _skips_on_device(phase) and not phase.scaler.is_enabled():
                for part in optimizers.parts(phase.optimizer):
                    part.found_inf = self.bad  # type: ignore[attr-defined]

    def begin_step(self) -> None:
        self.bad.zero_()
        self.attributes = dict(self._tensor_attributes())
        tensors = [*self.loss_scales, *torch_private.tree_leaves(list(self.attributes.values()))]
        if has_after_step(self.task):  # it may keep a moving average
            tensors += self.task.parameters()
        self.backups: list[Callable[[], None]] = []
        for module in filter(python_state.has_extra_state, self.task.modules()):
            self.backups.append(partial(module.set_extra_state, deepcopy(module.get_extra_state())))
        # A phase has already stepped by the time that a later one turns out to be bad.
        for phase in self.phases[:-1]:
            tensors += phase.weights
            if _skips_on_device(phase):
                tensors += _state_tensors(phase)
            else:
                self.backups.append(phase.optimizer_state.backup())
        tensors = list(map(dtensors.local, tensors))
        self.copies = {t: t.detach().clone() for t in filter(self._can_change, tensors)}
        self.copies.pop(self.task.steps_done, None)

    def allows_update(self, phase: "PhaseStep", logged: list[Metrics]) -> bool:
        """Judges a phase's loss and gradients. False if the caller has to leave the update out."""
        gradients = [weight.grad for weight in phase.weights if weight.grad is not None]
        if not phase.scaler.is_enabled():  # in fp16, gradients that overflow are nothing unusual
            self._note(~nn.utils.get_total_norm(map(values_of, gradients)).isfinite())
        for loss in (metrics["loss"] for metrics in logged):
            if isinstance(loss.total, Tensor) and loss.total.device == self.device:
                self._note(~loss.total.isfinite() & (loss.count != 0))  # type: ignore[union-attr]
        distributed.all_reduce_max_on_device(self.bad)

        if phase.scaler.is_enabled():  # the scaler skips the update if it finds a NaN
            if gradients:
                gradients[0].mul_(torch.where(self.bad > 0, torch.nan, 1.0))
            return True
        return _skips_on_device(phase) or not self.bad

    def _note(self, is_bad: Tensor) -> None:
        self.bad.masked_fill_(is_bad.reshape(()).to(self.device), 1)

    def is_known_bad(self) -> bool:
        """On a CPU, looking costs nothing. On a GPU, `after_step` runs, and is undone."""
        return not optimizers.can_have_graph(self.device) and bool(self.bad)

    def undo_if_bad(self) -> Metrics:
        bad = self.bad > 0
        for phase in filter(_skips_on_device, self.phases[:-1]):
            for tensor in _state_tensors(phase):
                if tensor not in self.copies:  # made in this step, and it began at zero
                    self.copies[tensor] = torch.zeros_like(tensor)
        resized = {}
        for tensor, copy in self.copies.items():
            if tensor.shape == copy.shape:
                torch.where(bad, copy, tensor.detach(), out=tensor.detach())
            else:
                resized[tensor] = copy

        # Only Python can undo the rest, so here the flag is read back.
        now = dict(self._tensor_attributes())
        replaced = [key for key, old in self.attributes.items() if now.get(key, old) is not old]
        if (resized or replaced or self.backups) and bad:
            for tensor, copy in resized.items():
                tensor.data = copy
            for module, name in replaced:
                setattr(module, name, self.attributes[module, name])
            for undo in self.backups:
                undo()
        self.copies, self.backups = {}, []
        return {SKIPPED: Sum(self.bad.clone())}

    def _tensor_attributes(self) -> Iterator[tuple[tuple[nn.Module, str], object]]:
        """Buffers, and other attributes that hold tensors without gradients."""
        for module in self.task.modules():
            buffers = torch_private.persistent_buffers(module)
            for name, value in torch_private.own_values(module).items():
                leaves = torch_private.tree_leaves(value) if isinstance(value, _HOLDERS) else ()
                if name in buffers or any(_is_state(leaf) for leaf in leaves):
                    yield (module, name), value

    def _can_change(self, tensor: object) -> bool:
        is_here = isinstance(tensor, Tensor) and tensor.device == self.device
        return is_here and can_be_overwritten(tensor)  # type: ignore[arg-type]


def _is_state(leaf: object) -> bool:
    return (
        isinstance(leaf, Tensor) and not isinstance(leaf, nn.Parameter) and not leaf.requires_grad
    )


def _skips_on_device(phase: "PhaseStep") -> bool:
    parts = optimizers.parts(phase.optimizer)
    return all(type(p) in (SGD, Adagrad, Adam, AdamW) and p.defaults["fused"] for p in parts)


def _state_tensors(phase: "PhaseStep") -> list[Tensor]:
    states = [state for part in optimizers.parts(phase.optimizer) for state in part.state.values()]
    values = [value for state in states for value in state.values()]
    return [dtensors.local(value) for value in values if isinstance(value, Tensor)]
