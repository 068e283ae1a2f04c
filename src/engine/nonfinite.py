"""`trainer.skip_nonfinite`: undoes a step whose loss or gradient is not finite, on all ranks.

The verdict is a tensor, `bad`, and stays on the device. A fused optimizer takes it as `found_inf`,
and skips its own update. Whatever else a step changes is copied before, and put back with
`torch.where`. So no step waits for the GPU, and the step can still be a CUDA graph.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW

from ..utils import contents, distributed, dtensors, torch_private
from ..utils.metrics import SKIPPED, Metrics, Sum
from . import optimizers
from .snapshot import Snapshot
from .task import Task, has_after_step
from .weights import values_of

if TYPE_CHECKING:
    from .step import PhaseStep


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
        tensors = list(self.loss_scales)
        if has_after_step(self.task):  # it may keep a moving average
            tensors += self.task.parameters()
        self.backups: list[Callable[[], None]] = []
        # A phase has already stepped by the time that a later one turns out to be bad.
        for phase in self.phases[:-1]:
            tensors += phase.weights
            if _skips_on_device(phase):
                tensors += _state_tensors(phase)
            else:
                self.backups.append(phase.optimizer_state.backup())
        # `data` is another object than the weight, which a snapshot would leave alone.
        self.known = {id(tensor): dtensors.local(tensor).data for tensor in tensors}
        self.before = Snapshot.of(self.task, {"engine": self.known}, with_buffers=True)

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
        bad, before = self.bad > 0, self.before
        pairs = [(before.objects[path], copy) for path, copy in before.contents.items()]
        for phase in filter(_skips_on_device, self.phases[:-1]):
            new = (dtensors.local(t) for t in _state_tensors(phase) if id(t) not in self.known)
            pairs += [(tensor, torch.zeros_like(tensor)) for tensor in new]  # they began at zero

        needs_python = bool(self.backups or before.extra_states or any(before.replaced()))
        for value, copy in pairs:
            is_here = isinstance(value, Tensor) and value.device == self.device
            if is_here and contents.are_alike(value, copy):
                torch.where(bad, copy, value.detach(), out=value.detach())
            else:
                needs_python = needs_python or before.has_changed(value, copy)
        if needs_python and bad:  # only here is the flag read back
            before.restore()
            for undo in self.backups:
                undo()
        del self.before, self.backups
        return {SKIPPED: Sum(self.bad.clone())}


def _skips_on_device(phase: "PhaseStep") -> bool:
    parts = optimizers.parts(phase.optimizer)
    return all(type(p) in (SGD, Adagrad, Adam, AdamW) and p.defaults["fused"] for p in parts)


def _state_tensors(phase: "PhaseStep") -> list[Tensor]:
    states = [state for part in optimizers.parts(phase.optimizer) for state in part.state.values()]
    values = [value for state in states for value in state.values()]
    return [value for value in values if isinstance(value, Tensor)]
