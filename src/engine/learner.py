"""A task with its optimizers: all that a step changes, and that a checkpoint must hold of it."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..utils import distributed, dtensors
from ..utils.errors import RunFailed
from ..utils.metrics import MetricAccumulator, Metrics
from . import optimizers, weights
from .attributes import Attributes
from .config import TrainerConfig
from .data import Batch, Incomplete
from .ddp import DDP
from .freezing import Freezing
from .phases import TrainedPhase
from .skipped import Skipped
from .step_checks import StepChecks
from .task import Phase, Task


class Learner:
    """Every rank calls each method."""

    def __init__(
        self,
        task: Task,
        phases: Mapping[str, Phase],  # by the prefix of their metrics, and with no gaps
        trainer: TrainerConfig,
        strategy: DDP,
        steps_done: int,
        total: int,
        callbacks: Mapping[str, Any],  # by name; their attributes are saved with the task's
    ) -> None:
        self.task, self.trainer, self.strategy, self.plan = task, trainer, strategy, strategy.plan
        self.total = total  # steps
        self.metrics = MetricAccumulator()  # this rank's, since the last logged line
        self.skipped = Skipped(self.plan.skip_unreadable)

        groups = [group for phase in phases.values() for group in phase.parameters]
        self.freezing = Freezing(task, groups, steps_done)
        strategy.set_up(task)
        self.phases = [
            TrainedPhase(prefix, phase, task, trainer, total, self.plan.device)
            for prefix, phase in phases.items()
        ]
        self.optimizers = [phase.optimizer for phase in self.phases]
        states = [phase.optimizer_state for phase in self.phases]
        self.checks = StepChecks(task, self.freezing, states)
        self.attributes = Attributes(task, callbacks)
        self.compared_at = steps_done  # the last step after which the ranks were found to agree
        self.synchronized_at: int | None = None
        self._wrap_losses()

    def _wrap_losses(self) -> None:
        """For the weights that train now. So it is called again whenever a group thaws."""
        for phase in self.phases:
            phase.weights = [w for w in phase.optimizer_state.weights if w.requires_grad]
            phase.loss = self.strategy.wrap(phase)
            if len(self.phases) > 1:  # one phase's loss must leave no gradient on another's weights
                phase.loss.keep_to_own_weights()
        self.active_phases = [phase for phase in self.phases if phase.weights]

    # ---- Around a step

    def take_note_of(self, batches: list[Batch]) -> None:
        """Of the samples that they lack."""
        self.skipped.note(batches)
        if isinstance(batches[0], Incomplete) and batches[0].is_tiny:
            for phase in self.phases:
                phase.batch_loss.expect_ranks_without_samples()

    def begin_step(self, batches: list[Batch], steps_done: int) -> None:
        self.take_note_of(batches)
        if steps_done in self.freezing.thaws:
            with self.freezing.thawing(steps_done):
                self._wrap_losses()
        self.set_rates(steps_done)
        self.strategy.begin_step(steps_done, self.attributes)

    def end_step(self, logged: list[Metrics], step: int) -> None:
        for metrics in logged:
            self.metrics.add(step, metrics)
        self.strategy.end_step()
        self.checks.after_step(step)

    def set_rates(self, steps_done: int) -> None:
        for phase in self.phases:
            phase.rate.set(steps_done)

    def rates(self) -> dict[str, float]:
        rates = {f"{phase.prefix}lr": phase.rate.value for phase in self.phases}
        return {name: rate for name, rate in rates.items() if rate is not None}

    # ---- Between steps

    def check_ranks_agree(self, step: int) -> None:
        if step != self.compared_at:
            self.strategy.check(step)
            self.compared_at = step

    def synchronize(self, step: int) -> None:
        """Before the weights are looked at: checks them, and makes norm statistics equal."""
        self.check_ranks_agree(step)
        self.strategy.synchronize()
        self.synchronized_at = step
        if distributed.all_reduce_max([not weights.are_finite(self.task)])[0]:
            raise RunFailed(
                f"The weights are not finite after step {step}, and were not saved. "
                "Try a lower optimizer.lr, or set trainer.clip_norm."
            )

    @contextmanager
    def ready_to_evaluate(self, step: int) -> Iterator[Task]:
        self.synchronize(step)
        with optimizers.evaluation_weights(self.optimizers):
            yield self.task
        self.strategy.synchronize()  # `score` may have changed a buffer, on rank 0 alone

    # ---- Checkpoints

    def state_dict(self) -> dict[str, Any]:
        self.checks.before_save()
        with optimizers.evaluation_weights(self.optimizers) as training_weights:
            saved = weights.of(self.task)
            if training_weights:  # which come back at the end of this block
                saved = copy.deepcopy(saved)
        return saved | {
            "window": self.metrics.all_gather_sums(),  # what has not been logged yet
            "skipped": self.skipped.listed(),
            "training_weights": {self.freezing.names[w]: v for w, v in training_weights.items()},
            "phases": [phase.state_dict() for phase in self.phases],
            "by_hand": self.freezing.state_dict(),
            **self.attributes.state_dict(),
            **self.strategy.state_dict(),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        weights.restore(self.task, saved)
        for weight, name in self.freezing.names.items():
            if name in saved["training_weights"]:
                values = dtensors.laid_out_like(weight, saved["training_weights"][name])
                weight.detach().copy_(values)
        for phase, saved_phase in zip(self.phases, saved["phases"], strict=True):
            phase.load_state_dict(saved_phase)
        optimizers.follow_new_dtypes(self.optimizers, self.freezing.names, weights.by_name(saved))
        self.freezing.load_state_dict(saved["by_hand"])
        self.attributes.load_state_dict(saved)
        self.metrics.restore(saved["window"])
        vars(self.skipped).update(saved["skipped"])
