"""A phase that takes several gradients in a step: for `Task.gradients`, or for a closure."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor

from ..utils import distributed, dtensors, seeding
from ..utils.errors import RunFailed
from ..utils.metrics import Mean, MetricAccumulator, Metrics, Sum
from ..utils.objects.snapshot import Snapshot
from . import weights
from .data import Batch, copy_of
from .ddp import DDP
from .phases import TrainedPhase
from .task import Loss, Task


class Step(Protocol):
    """The parts of `TrainStep` that a method puts together."""

    task: Task
    strategy: DDP
    device: torch.device

    def backward(self, phase: TrainedPhase, batches: list[Batch]) -> list[Metrics]: ...
    def clip(self, phase: TrainedPhase) -> list[Metrics]: ...
    def update(self, phase: TrainedPhase) -> list[Metrics]: ...
    def logged_once(self, values: Mapping[str, Tensor]) -> list[Metrics]: ...


class Method:
    """Serves one phase in one step."""

    def __init__(self, step: Step, phase: TrainedPhase, batches: list[Batch]) -> None:
        self.step, self.phase, self.batches = step, phase, batches
        self.measured: list[Metrics] = []
        self.losses: list[Tensor] = []  # of each call of `backward`
        self.passes = 0
        # This rank's own random numbers: as each pass begins with them, and as the first left them.
        self.noise_before = self.noise_after = seeding.bookmark(step.device)

    def run(self) -> list[Metrics]:
        """Updates the phase's weights, and returns what to log."""
        step, phase = self.step, self.phase
        with step.strategy.same_noise(f"{phase.prefix}gradients"):
            if phase.needs_closure:
                phase.optimizer.step(self._closure)  # type: ignore[arg-type]
            else:
                returned = self._gradients()
        self.noise_after()
        if phase.needs_closure:
            return self.measured
        self._multiply_gradients(self._loss_scale())  # as fp16's scaler expects them
        return self.measured + returned + step.clip(phase) + step.update(phase)

    def _closure(self) -> Tensor:
        first = len(self.losses)
        measured = self._gradients() + self.step.clip(self.phase)
        self.measured += measured if first == 0 else []
        return self.losses[first]

    def _gradients(self) -> list[Metrics]:
        calls, returned = len(self.losses), None
        if self.phase.gradients is None:
            self.backward()
        else:
            returned = self.phase.gradients(self.backward)
        if len(self.losses) == calls:
            raise RunFailed("gradients() must call backward() at least once.")
        if not isinstance(returned, Mapping | None):
            raise RunFailed("gradients() must return a dict of numbers to log, or nothing.")
        values = {name: _as_tensor(name, value) for name, value in (returned or {}).items()}
        return self.step.logged_once(values)

    def backward(self, loss: Callable[[Batch], Loss] | None = None) -> Tensor:
        """What the task gets: see `Task.gradients`."""
        batch_loss = self.phase.batch_loss
        usual, batch_loss.function = batch_loss.function, loss or batch_loss.function
        with seeding.preserved(self.step.device), torch.enable_grad():
            value = self._one_pass()
            while self._has_overflowed(value):  # the task must not get infinite gradients
                self.phase.scaler.update(new_scale=self.phase.scaler.get_scale() / 2)
                self._one_pass()
        batch_loss.function = usual
        self._multiply_gradients(1 / self._loss_scale())
        self.losses.append(value)
        return value

    def _one_pass(self) -> Tensor:
        step, is_first = self.step, self.passes == 0
        self.passes += 1
        self.phase.zero_grad()
        self.noise_before()
        # Only the first pass moves running statistics, or fills a queue.
        buffers = {} if is_first else weights.buffers_by_name(step.task)
        values = Snapshot(buffers)
        with step.strategy.one_of_several_passes(is_first):
            measured = step.backward(self.phase, list(map(copy_of, self.batches)))
        values.restore()
        for key, buffer in buffers.items():  # in case the loss has put a new tensor in its place
            path, _, name = key.rpartition(".")
            setattr(step.task.get_submodule(path), name, buffer)
        if is_first:
            self.measured, self.noise_after = measured, seeding.bookmark(step.device)

        sums = MetricAccumulator()
        for metrics in measured:
            sums.add(0, {"loss": metrics["loss"]})
        return torch.tensor(sums.all_reduce().get("loss", 0.0), device=step.device)

    def _has_overflowed(self, loss: Tensor) -> bool:
        scaler = self.phase.scaler
        if not (scaler.is_enabled() and loss.isfinite() and scaler.get_scale() > 1):
            return False
        found = (weight.grad for weight in self.phase.weights if weight.grad is not None)
        is_finite = all(weights.values_of(gradient).isfinite().all() for gradient in found)
        return bool(distributed.all_reduce_max([not is_finite])[0])

    def _loss_scale(self) -> float:
        """A power of two, so it changes no bit. Except in fp16, it is 1."""
        return self.phase.scaler.get_scale()

    def _multiply_gradients(self, factor: float) -> None:
        """Into new tensors: the next pass reuses the old memory, and the task may keep these."""
        for weight in self.phase.weights:
            if weight.grad is not None:
                weight.grad = weight.grad * factor


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Mean | Sum):
        return _as_tensor(name, value.total / getattr(value, "count", 1))
    tensor = dtensors.whole(value).detach() if isinstance(value, Tensor) else torch.tensor(value)
    if tensor.numel() != 1:
        raise RunFailed(f"gradients() must give {name!r} as one number.")
    return tensor
