"""Undoes a step whose loss or gradient is not finite, on all ranks.

The verdict is a tensor, `bad`, and stays on the device. A fused optimizer takes it as `found_inf`,
and skips its own update. Whatever else a step changes is copied before, and put back with
`torch.where`. So no step waits for the GPU, and the step can still be a CUDA graph.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import SGD, Adagrad, Adam, AdamW

from ...engine import optimizers
from ...engine.data import Batch
from ...engine.learner import Learner
from ...engine.phases import TrainedPhase
from ...engine.step import TrainStep
from ...engine.task import has_after_step
from ...engine.weights import values_of
from ...runner.config import Config
from ...utils import activity, distributed, dtensors
from ...utils.metrics import Metrics, Sum
from ...utils.objects import contents
from ...utils.objects.snapshot import Snapshot
from .counting import SKIPPED, WithoutSkippedSteps
from .torch_private import loss_scale_state


class SkippingStep(TrainStep):
    config: Config

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        limit = self.config["trainer"]["skip_nonfinite"]
        learner.metrics = WithoutSkippedSteps(learner.skipped, limit)
        self.bad = torch.zeros((), device=self.device)  # 1 or 0, and the same on all ranks
        for phase in filter(_skips_on_device, learner.phases):
            if not phase.scaler.is_enabled():
                for part in optimizers.parts(phase.optimizer):
                    part.found_inf = self.bad  # type: ignore[attr-defined]

    def run(self, batches: list[Batch]) -> list[Metrics]:
        self.phases = self.learner.active_phases
        self.bad.zero_()
        self._keep_copies()
        logged = super().run(batches)
        with torch.no_grad():
            return [*logged, self._undo_if_bad()]

    def _keep_copies(self) -> None:
        tensors = [t for phase in self.phases for t in loss_scale_state(phase.scaler, self.device)]
        # Both may change weights: `after_step` a moving average, and a method as SAM does.
        if has_after_step(self.task) or any(phase.has_own_method for phase in self.phases):
            tensors += self.task.parameters()
        self.backups: list[Callable[[], None]] = []
        for phase in self._early_phases():
            tensors += phase.weights
            if _skips_on_device(phase):
                tensors += _state_tensors(phase)
            else:
                self.backups.append(phase.optimizer_state.backup())
        # `data` is another object than the weight, which a snapshot would leave alone.
        self.known = {id(tensor): dtensors.local(tensor).data for tensor in tensors}
        self.before = Snapshot.of(self.task, {"engine": self.known}, with_buffers=True)

    def _early_phases(self) -> list[TrainedPhase]:
        """Those that have stepped by the time that a later pass turns out to be bad."""
        return [each for each in self.phases if each is not self.phases[-1] or each.needs_closure]

    def backward(self, phase: TrainedPhase, batches: list[Batch]) -> list[Metrics]:
        measured = super().backward(phase, batches)
        for loss in (metrics["loss"] for metrics in measured):
            if isinstance(loss.total, Tensor) and loss.total.device == self.device:
                self._note(~loss.total.isfinite() & (loss.count != 0))  # type: ignore[union-attr]
        return measured

    def clip(self, phase: TrainedPhase) -> list[Metrics]:
        """First, the ranks come to a verdict on the phase's losses and gradients."""
        gradients = [weight.grad for weight in phase.weights if weight.grad is not None]
        if not phase.scaler.is_enabled():  # in fp16, gradients that overflow are nothing unusual
            self._note(~nn.utils.get_total_norm(map(values_of, gradients)).isfinite())
        if distributed.connected():
            with activity.timed("waiting"):
                dist.all_reduce(self.bad, dist.ReduceOp.MAX, distributed.groups.gradients)
        if phase.scaler.is_enabled() and gradients:  # the scaler skips the update if it finds a NaN
            gradients[0].mul_(torch.where(self.bad > 0, torch.nan, 1.0))
        return super().clip(phase)

    def _note(self, is_bad: Tensor) -> None:
        self.bad.masked_fill_(is_bad.reshape(()).to(self.device), 1)

    def update(self, phase: TrainedPhase) -> list[Metrics]:
        skips_by_itself = phase.scaler.is_enabled() or _skips_on_device(phase)
        return super().update(phase) if skips_by_itself or not self.bad else []

    def after_step(self) -> None:
        """On a CPU, looking costs nothing. On a GPU, it runs, and is undone."""
        if optimizers.can_have_graph(self.device) or not self.bad:
            super().after_step()

    def _undo_if_bad(self) -> Metrics:
        bad, before = self.bad > 0, self.before
        pairs = [(before.objects[path], copy) for path, copy in before.contents.items()]
        for phase in filter(_skips_on_device, self._early_phases()):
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


def _skips_on_device(phase: TrainedPhase) -> bool:
    parts = optimizers.parts(phase.optimizer)
    return all(type(p) in (SGD, Adagrad, Adam, AdamW) and p.defaults["fused"] for p in parts)


def _state_tensors(phase: TrainedPhase) -> list[Tensor]:
    states = [state for part in optimizers.parts(phase.optimizer) for state in part.state.values()]
    values = [value for state in states for value in state.values()]
    return [value for value in values if isinstance(value, Tensor)]
