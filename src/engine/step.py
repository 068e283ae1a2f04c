"""One training step: zero_grad, forward, backward, clip, optimizer.step.

`PhaseStep.__call__` has those lines. Most tasks have one phase. A GAN has two, each with its own
loss and optimizer, and `TrainStep` runs them in order.

With `trainer.cuda_graph`, `TrainStep.run_eagerly` is recorded once and then replayed. So its code
must not read a value back from the GPU, or use a Python number that changes from step to step.
"""

import copy
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from ..utils import distributed, dtensors, seeding
from ..utils.errors import RunFailed
from ..utils.metrics import Mean, Metrics, accumulator, samples_in_batch
from . import cuda_graph, optimizers, precision, weights
from .attributes import Attributes
from .config import TrainerConfig
from .data import Batch, Plan, size_of, what_is_left
from .freezing import Freezing
from .nonfinite import NonFiniteGuard
from .optimizers.rates import LearningRate
from .optimizers.state import OptimizerState
from .parallel import Strategy
from .step_checks import StepChecks
from .task import Phase, Task, has_after_step


class PhaseStep:
    """One loss's part of a step."""

    def __init__(
        self, phase: Phase, task: Task, trainer: TrainerConfig, total: int, device: torch.device
    ) -> None:
        assert phase.loss is not None and phase.optimizer is not None and phase.schedule is not None
        self.trainer, self.device = trainer, device
        self.optimizer = optimizers.build(phase.optimizer, list(phase.parameters), task)
        self.optimizer_state = OptimizerState(self.optimizer, task)
        self.rate = LearningRate(self.optimizer, phase.schedule, total, device)
        self.dtype = precision.dtype(trainer, device)
        # fp16 multiplies the loss by a large number, so that small gradients do not become zero.
        self.scaler = torch.GradScaler(device.type, enabled=self.dtype == torch.float16)
        self.plain_loss = torch.compile(phase.loss) if trainer.compile else phase.loss

    def wrap_loss(self, strategy: Strategy) -> None:
        """For the weights that train now."""
        self.weights = [weight for weight in self.optimizer_state.weights if weight.requires_grad]
        self.loss = strategy.wrap(self.plain_loss, self.weights, self.scaler)

    def __call__(
        self,
        batches: list[Batch],
        sizes: list[int],
        guard: NonFiniteGuard | None,
        same_noise: AbstractContextManager,
    ) -> list[Metrics]:
        """`batches` is this rank's part of the global batch, in pieces of these `sizes`."""
        trainer, logged = self.trainer, []
        self.optimizer.zero_grad()

        for batch, size in zip(self.loss.micro_batches(batches), sizes, strict=True):
            with precision.autocast(self.device, self.dtype), samples_in_batch(size):
                loss, metrics = self.loss(batch)
            loss.backward(inputs=self.loss.backward_inputs)
            logged.append({name: metric.detach() for name, metric in metrics.items()})
        # Now every rank has the gradient that one process would get from the whole batch.
        self.loss.finish_gradients()

        if guard and not guard.allows_update(self, logged):  # for trainer.skip_nonfinite
            return logged

        if trainer.clip_norm is not None:
            self.scaler.unscale_(self.optimizer)
            norm = nn.utils.clip_grad_norm_(self.weights, trainer.clip_norm)
            if self.loss.logs_shared_values:
                logged.append({"grad_norm": Mean(dtensors.whole(norm), 1)})

        with same_noise:  # on all ranks, if the optimizer draws any
            if self.scaler.is_enabled():  # fp16 skips the update if a gradient has overflowed
                self.scaler.step(self.optimizer)
                self.scaler.update()
            else:
                self.optimizer.step()
        return logged

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer_state.state_dict(self.rate.scheduled_keys())
        return state | {"scaler": self.scaler.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.optimizer_state.load_state_dict(saved)
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])


class TrainStep:
    """A task with its optimizers: everything that a step changes."""

    def __init__(
        self,
        task: Task,
        phases: Mapping[str, Phase],  # by the prefix of their metrics, and with no gaps
        trainer: TrainerConfig,
        strategy: Strategy,
        plan: Plan,
        steps_done: int,
        total: int,
        callbacks: Mapping[str, Any],  # by name; their attributes are saved with the task's
    ) -> None:
        self.task, self.trainer, self.strategy, self.plan = task, trainer, strategy, plan
        self.total = total
        self.metrics = accumulator(exact=bool(plan.slices))  # this rank's, since the last log line

        groups = [group for phase in phases.values() for group in phase.parameters]
        self.freezing = Freezing(task, groups, steps_done)
        strategy.set_up(task)
        self.phases = {
            prefix: PhaseStep(phase, task, trainer, total, plan.device)
            for prefix, phase in phases.items()
        }
        self.optimizers = [phase.optimizer for phase in self.phases.values()]
        states = [phase.optimizer_state for phase in self.phases.values()]
        self.checks = StepChecks(task, self.freezing, states)
        self.attributes = Attributes(task, callbacks)
        self.full_sizes = [share.stop - share.start for share in plan.shares()]
        self.compared_at = steps_done  # the last step after which the ranks were found to agree
        self.uses_graph = cuda_graph.is_wanted(trainer, plan)
        self._start_training()

    def _start_training(self) -> None:
        """Again whenever a group of weights thaws."""
        for phase in self.phases.values():
            phase.wrap_loss(self.strategy)
            if len(self.phases) > 1:  # one phase's loss must leave no gradient on another's weights
                phase.loss.keep_to_own_weights()
        self.active = {prefix: phase for prefix, phase in self.phases.items() if phase.weights}

        self.guard = self.graph = None
        if self.trainer.skip_nonfinite:
            self.guard = NonFiniteGuard(self.task, list(self.active.values()), self.plan.device)
        if self.uses_graph:
            warmup = self.strategy.graph_warmup_steps
            self.graph = cuda_graph.GraphedStep(
                self.run_eagerly, self.task, self.optimizers, self.plan.device, warmup
            )

    def __call__(self, batches: list[Batch], steps_done: int) -> None:
        if steps_done in self.freezing.thaws:
            with self.freezing.thawing(steps_done):
                self._start_training()
        self.set_rates(steps_done)

        self.steps_done = steps_done
        self.sizes = list(map(size_of, batches, self.full_sizes))
        self.strategy.begin_step(steps_done, self.attributes)  # seeds dropout and other noise
        run = self.graph or self.run_eagerly
        with self.strategy.around_step():
            logged = run(list(map(what_is_left, batches)))
        for metrics in logged:
            self.metrics.add(steps_done + 1, metrics)
        self.strategy.after_step()
        self.checks.after_step(steps_done + 1)

    def run_eagerly(self, batches: list[Batch]) -> list[Metrics]:
        """Updates every phase, and returns what to log."""
        logged, guard = [], self.guard
        if guard:
            guard.begin_step()
        with distributed.in_pieces(self.plan.accumulate, self.plan.slices):
            for prefix, phase in self.active.items():
                draws = self.can_seed and optimizers.may_draw(phase.optimizer)
                same_noise = self._seeded_for_update(prefix) if draws else nullcontext()
                for metrics in phase(batches, self.sizes, guard, same_noise):
                    logged.append({prefix + name: each for name, each in metrics.items()})
            with torch.no_grad():
                self.task.steps_done.add_(1)
                if not (guard and guard.is_known_bad()):
                    self._seed_after_step()
                    self.task.after_step()
                if guard:
                    logged.append(guard.undo_if_bad())
        return logged

    @property
    def can_seed(self) -> bool:
        """Slices seed all ranks alike anyway, and a CUDA graph cannot be seeded inside a step."""
        return not self.plan.slices and (self.graph is None or self.graph.has_given_up)

    @contextmanager
    def _seeded_for_update(self, prefix: str) -> Iterator[None]:
        """Afterwards, the next phase's dropout goes on with this rank's own numbers."""
        plan = self.plan
        with seeding.preserved(plan.device):
            seeding.seed_all("update", plan.seed, self.steps_done, prefix, device=plan.device)
            yield

    def _seed_after_step(self) -> None:
        """If `after_step` changes the weights at random, all ranks must draw the same."""
        if self.plan.world_size > 1 and self.can_seed and has_after_step(self.task):
            seeding.seed_all("after step", self.plan.seed, self.steps_done, device=self.plan.device)

    def set_rates(self, steps_done: int) -> None:
        for phase in self.phases.values():
            phase.rate.set(steps_done)
            if self.graph and phase.rate.scheduled_keys() - {"lr"}:
                self.graph.give_up("the scheduler changes more than the learning rate")

    def rates(self) -> dict[str, float]:
        rates = {f"{prefix}lr": phase.rate.value for prefix, phase in self.phases.items()}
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
        if distributed.all_reduce_max([not weights.are_finite(self.task)])[0]:
            raise RunFailed(
                f"The weights are not finite after step {step}, and were not saved. "
                "Try a lower optimizer.lr, or set trainer.clip_norm."
            )

    @contextmanager
    def ready_to_evaluate(self, step: int) -> Iterator[Task]:
        self.synchronize(step)
        with self.between_steps("a validation"), optimizers.evaluation_weights(self.optimizers):
            yield self.task
        self.strategy.synchronize()  # `score` may have changed a buffer, on rank 0 alone

    def between_steps(self, who: str) -> AbstractContextManager:
        """Goes around code that may change the task in a way that a CUDA graph would miss."""
        return self.graph.watching(who) if self.graph else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """A collective."""
        self.checks.before_save()
        with optimizers.evaluation_weights(self.optimizers) as training_weights:
            saved = weights.of(self.task)
            if training_weights:  # which come back at the end of this block
                saved = copy.deepcopy(saved)
        saved["training_weights"] = {self.freezing.names[w]: v for w, v in training_weights.items()}
        saved["phases"] = [phase.state_dict() for phase in self.phases.values()]
        return saved | {"by_hand": self.freezing.state_dict()} | self.attributes.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        weights.restore(self.task, saved)
        for weight, name in self.freezing.names.items():
            if name in saved.get("training_weights", ()):
                weight.detach().copy_(
                    dtensors.laid_out_like(weight, saved["training_weights"][name])
                )
        for phase, saved_phase in zip(self.phases.values(), saved["phases"], strict=True):
            phase.load_state_dict(saved_phase)
        optimizers.follow_new_dtypes(self.optimizers, self.freezing.names, weights.by_name(saved))
        if "by_hand" in saved:
            self.freezing.load_state_dict(saved["by_hand"])
        self.attributes.load_state_dict(saved)
