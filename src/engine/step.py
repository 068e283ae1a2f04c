"""One training step: zero_grad, forward, backward, clip, optimizer.step.

Every rank runs it, on its own part of the batch. Most tasks have one phase. A GAN has two, each
with its own loss and optimizer.

Do not read a value back from the GPU here, as `.item()` does: the GPU would wait in every step.
To log a value, put it in `measured`, as a tensor.
"""

from collections.abc import Iterator, Mapping
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from ..utils import dtensors
from ..utils.metrics import Mean, Metrics, samples_in_batch
from . import precision
from .data import Batch, Split, size_of, what_is_left
from .learner import Learner
from .methods import Method
from .optimizers import may_draw
from .phases import TrainedPhase


class TrainStep:
    def __init__(self, learner: Learner) -> None:
        self.learner, self.task, self.strategy = learner, learner.task, learner.strategy
        self.trainer, self.device = learner.trainer, learner.plan.device
        self.full_sizes = learner.plan.sizes()

    def __call__(self, batches: list[Batch], steps_done: int) -> None:
        """`batches` is this rank's part of the batch: one piece, or `trainer.accumulate` many."""
        self.learner.begin_step(batches, steps_done)  # sets the learning rate, and seeds dropout
        self.sizes = list(map(size_of, batches, self.full_sizes))  # a sample may be missing
        logged = self.run(list(map(what_is_left, batches)))
        self.learner.end_step(logged, steps_done + 1)

    def run(self, batches: list[Batch]) -> list[Metrics]:
        """Updates the weights, and returns what to log."""
        logged = []
        with self.strategy.in_step():
            for phase in self.learner.active_phases:
                phase.zero_grad()
                if phase.has_own_method:  # such as SAM. It makes the same three calls
                    measured = Method(self, phase, batches).run()
                else:
                    measured = self.backward(phase, batches) + self.clip(phase) + self.update(phase)
                logged += [phase.named(metrics) for metrics in measured]
            with torch.no_grad():
                self.task.steps_done.add_(1)
                self.after_step()
        return logged

    def backward(self, phase: TrainedPhase, batches: list[Batch]) -> list[Metrics]:
        """Leaves in `.grad` the gradient that one process would get from the whole batch."""
        measured = []
        phase.batch_loss.begin(batches, self.sizes, phase.loss.go_to)
        for batch, size in zip(phase.loss.micro_batches(batches), self.sizes, strict=True):
            with precision.autocast(self.device, phase.dtype), samples_in_batch(size):
                loss, metrics = phase.loss(batch)  # the task's loss, by way of batch_loss.py
            loss.backward(inputs=phase.loss.backward_inputs)
            measured.append({name: metric.detach() for name, metric in metrics.items()})
        phase.loss.finish_gradients()
        return measured

    def clip(self, phase: TrainedPhase) -> list[Metrics]:
        """From here on, the gradient is the same on all ranks."""
        trainer, measured = self.trainer, {}
        if phase.unscales:  # for fp16. In any other precision, the scaler does nothing
            phase.scaler.unscale_(phase.optimizer)
        if trainer.clip_norm is not None:
            measured["grad_norm"] = nn.utils.clip_grad_norm_(phase.weights, trainer.clip_norm)
        return self.logged_once(measured)

    def update(self, phase: TrainedPhase) -> list[Metrics]:
        measured: dict[str, Tensor] = {}
        # Each rank has random numbers of its own. But all must make the same update.
        with self.strategy.same_noise(phase.prefix) if may_draw(phase.optimizer) else nullcontext():
            phase.scaler.step(phase.optimizer)  # fp16 skips the update if a gradient has overflowed
            phase.scaler.update()
        return self.logged_once(measured)

    def logged_once(self, values: Mapping[str, Tensor]) -> list[Metrics]:
        """For values that are the same on all ranks."""
        means: Metrics = {name: Mean(dtensors.whole(each), 1) for name, each in values.items()}
        return [means] if means and self.learner.plan.rank == 0 else []

    def after_step(self) -> None:
        self.strategy.seed_after_step()
        self.task.after_step()

    # ---- For a subclass, such as an extra's

    @classmethod
    def prepare(cls, task: nn.Module) -> None:
        """Called with a newly built task, before it gets its optimizers."""

    def batches(self, split: Split, start: int) -> Iterator[list[Batch]]:
        """What the loop gives this step, from step `start` on."""
        return split.train_batches(self.learner.plan, start)

    def close(self) -> None:
        """Called when the loop has ended."""
