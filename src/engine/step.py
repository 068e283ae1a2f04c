"""One training step: zero_grad, forward, backward, clip, optimizer.step.

`PhaseStep.__call__` has those lines. Most tasks have one phase. A GAN has two, each with its own
loss and optimizer, and `TrainStep` runs them in order.

On a GPU, `TrainStep.run_eagerly` is recorded once and then replayed as a CUDA graph. So the code in
it must not read a value back from the GPU, or use a Python number that changes from step to step.
"""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..utils import distributed, seeding
from ..utils.errors import Refused, RunFailed
from ..utils.metrics import Mean, MetricAccumulator
from . import cuda_graph, optimizers, precision, weights
from .config import TrainerConfig
from .data import Batch, Plan
from .parallel import Strategy
from .schedules import Schedule
from .task import OptimizerFactory, Phase, Task


class PhaseStep:
    """One optimizer's part of a step."""

    def __init__(
        self, phase: Phase, trainer: TrainerConfig, strategy: Strategy, device: torch.device
    ) -> None:
        assert phase.loss is not None and phase.optimizer is not None and phase.schedule is not None
        self.trainer, self.device, self.schedule = trainer, device, phase.schedule
        groups = optimizers.trainable_groups(phase.parameters)
        self.weights = [weight for group in groups for weight in group["params"]]
        self.optimizer = optimizers.build(phase.optimizer, groups, device)
        self.rate = optimizers.LearningRate(self.optimizer, device)
        self.dtype = precision.dtype(trainer, device)
        # fp16 multiplies the loss by a large number, so that small gradients do not become zero.
        self.scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)
        loss = torch.compile(phase.loss) if trainer.compile else phase.loss
        self.loss = strategy.wrap(loss, self.weights, self.scaler)

    def __call__(self, batches: list[Batch]) -> list[dict[str, Mean]]:
        """`batches` is this rank's part of the global batch, in `trainer.accumulate` pieces."""
        trainer, logged = self.trainer, []
        self.optimizer.zero_grad()

        for batch in self.loss.micro_batches(batches):
            with precision.autocast(self.device, self.dtype):
                loss, means = self.loss(batch)
            loss.backward(inputs=self.loss.backward_inputs)
            logged.append({name: mean.detach() for name, mean in means.items()})
        # Now every rank has the gradient that one process would get from the whole batch.
        self.loss.finish_gradients()

        if trainer.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            norm = nn.utils.clip_grad_norm_(self.weights, trainer.clip_norm)
            logged.append({"grad_norm": Mean(norm, 1)})

        if self.scaler.is_enabled():  # fp16 skips the update if a gradient has overflowed
            self.scaler.step(self.optimizer)
            self.scaler.update()
        else:
            self.optimizer.step()
        return logged

    def state_dict(self) -> dict[str, Any]:
        return {
            "optimizer": optimizers.state_of(self.optimizer),
            "scaler": self.scaler.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        optimizers.restore(self.optimizer, saved["optimizer"])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


class TrainStep:
    """A task with its optimizers: everything that a step changes."""

    def __init__(
        self,
        task: Task,
        optimizer: OptimizerFactory,
        schedule: Schedule,
        trainer: TrainerConfig,
        strategy: Strategy,
        plan: Plan,
        total: int,
    ) -> None:
        self.task, self.strategy, self.plan, self.total = task, strategy, plan, total
        self.metrics = MetricAccumulator()  # this rank's, since the last line in the log
        task.train()
        strategy.set_up(task)
        self.phases = {
            prefix: PhaseStep(phase, trainer, strategy, plan.device)
            for prefix, phase in _phases_by_prefix(task, optimizer, schedule).items()
        }
        if len(self.phases) > 1:  # one phase's loss must leave no gradient on another's weights
            for phase in self.phases.values():
                phase.loss.keep_to_own_weights()

        self.graph = None
        if cuda_graph.is_wanted(trainer, plan):
            capturable = all(optimizers.is_capturable(p.optimizer) for p in self.phases.values())
            self.graph = cuda_graph.GraphedStep(
                self.run_eagerly, task, plan.device, capturable, strategy.graph_warmup_steps
            )

    def __call__(self, batches: list[Batch], steps_done: int) -> None:
        # Dropout and other noise follow from the seed and the step, so a resumed run repeats them.
        plan = self.plan
        seeding.seed_all("step", plan.seed, steps_done, plan.rank, device=plan.device)
        self.set_rates(steps_done)
        run = self.graph or self.run_eagerly
        for means in run(batches):
            self.metrics.add(steps_done + 1, means)

    def run_eagerly(self, batches: list[Batch]) -> list[dict[str, Mean]]:
        """Updates every phase, and returns what to log."""
        logged = []
        with distributed.accumulating(len(batches) > 1):
            for prefix, phase in self.phases.items():
                for means in phase(batches):
                    logged.append({prefix + name: mean for name, mean in means.items()})
            with torch.no_grad():
                self.task.steps_done.add_(1)
                self.task.after_step()
                self.strategy.after_step()
        return logged

    def set_rates(self, steps_done: int) -> None:
        for phase in self.phases.values():
            phase.rate.scale(phase.schedule.factor(steps_done, self.total))

    def rates(self) -> dict[str, float]:
        return {f"{prefix}lr": phase.rate.value for prefix, phase in self.phases.items()}

    def synchronize(self, step: int) -> None:
        """Before the weights are looked at: makes them equal on all ranks, and checks them."""
        self.strategy.synchronize()
        if distributed.all_reduce_max([not weights.are_finite(self.task)])[0]:
            raise RunFailed(
                f"The weights are not finite after step {step}, and were not saved. "
                "Try a lower optimizer.lr, or set trainer.clip_norm."
            )

    def between_steps(self, who: str) -> AbstractContextManager:
        """Goes around code that may change the task in a way that a CUDA graph would miss."""
        return self.graph.watching(who) if self.graph else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        phases = [phase.state_dict() for phase in self.phases.values()]
        return {**weights.of(self.task), "phases": phases}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        weights.restore(self.task, saved)
        for phase, saved_phase in zip(self.phases.values(), saved["phases"], strict=True):
            # A copy, or the optimizer would keep the checkpoint's file mapped.
            phase.load_state_dict(copy.deepcopy(saved_phase))


def _phases_by_prefix(
    task: Task, optimizer: OptimizerFactory, schedule: Schedule
) -> dict[str, Phase]:
    """The task's phases with their gaps filled in, each under the prefix of its metrics."""
    given, phases = task.phases(), {}
    for number, phase in enumerate(given):
        prefix = "train/"
        if phase.name or len(given) > 1:
            prefix += f"{phase.name or f'phase{number}'}/"
        if prefix in phases:
            raise Refused(f"Two phases are named {phase.name!r}. Give each its own name.")
        phases[prefix] = replace(
            phase,
            loss=phase.loss or task.loss,
            optimizer=phase.optimizer or optimizer,
            schedule=copy.deepcopy(phase.schedule or schedule),  # a schedule may have state
        )
    return phases
