"""A step that gives the same bits on any number of ranks.

The global batch is cut into a fixed number of slices, and the ranks share these out. Nothing that
happens to a slice depends on the rank that has it:

- Its random numbers follow from the step and its own number.
- It starts from the buffers and attributes that the step began with. All ranks go on with what
  slice 0 leaves in them. So, as for ranks, the other slices must leave the same.
- Its gradient has a fixed place in one sum, which tree_sum.py works out.
"""

import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn

from ...engine import kernels
from ...engine.attributes import Attributes
from ...engine.config import TrainerConfig
from ...engine.data import Batch, Plan
from ...engine.ddp import DDP
from ...engine.loss_module import TINY, LossModule, ParallelLoss, without_own_backward
from ...engine.phases import TrainedPhase
from ...engine.replicas import STATISTICS, running_statistics, work_would_be_dropped
from ...engine.step import TrainStep
from ...engine.task import Task
from ...engine.weights import checksums, with_sparse_gradients
from ...utils import distributed, seeding, torch_private
from ...utils.errors import Refused, RunFailed
from ...utils.logging.console import say
from ...utils.metrics import Metrics
from ...utils.objects import walking
from ...utils.objects.snapshot import Change, Snapshot, fingerprint, has_extra_state
from ...utils.trees import leaves, tree_map
from .tree_sum import TreeSum

WATCHED_STEPS = 2  # at each launch's start, in which the task's habits are found out

Outcome = dict[str, str]  # by the name of each thing that a slice has changed: its fingerprint


@contextmanager
def same_kernels(fills_new_tensors: bool) -> Iterator[None]:
    """Deterministic ones, on one thread: the number of threads changes the last bits on a CPU."""
    settings: Any = torch.utils.deterministic
    before = torch.get_num_threads(), settings.fill_uninitialized_memory, cudnn.benchmark
    torch.set_num_threads(1)
    # Filling every new tensor is slow, and only helps code that reads from torch.empty.
    settings.fill_uninitialized_memory, cudnn.benchmark = fills_new_tensors, False
    try:
        with kernels.chosen(torch.device("cpu"), deterministic=True):
            yield
    finally:
        threads, settings.fill_uninitialized_memory, cudnn.benchmark = before
        torch.set_num_threads(threads)


class SlicedStep(TrainStep):
    def run(self, batches: list[Batch]) -> list[Metrics]:
        return super().run(list(map(_in_own_memory, batches)))


def _in_own_memory(batch: Batch) -> Batch:
    """Data on the device comes as tuples of views. A kernel may round differently on a view."""
    if type(batch) is not tuple or not all(type(each) is Tensor for each in batch):
        return batch
    return tuple(map(torch.clone, batch))


class Slices(DDP):
    def __init__(self, trainer: TrainerConfig, plan: Plan) -> None:
        super().__init__(trainer, plan)
        self.seeds_inside_step = False  # `seed` treats all ranks alike anyway
        self.to_allow_gather = "trainer.slices=null" if plan.pieces != 1 else ""
        self.steps = self.steps_done = self.phases_done = 0  # of this launch, the run, this step
        self.phases, self.has_methods = 0, False
        self.between_passes = Snapshot({})
        self.loss_changes_weights = False
        self.late_change = torch.zeros((), dtype=torch.bool, device=plan.device)  # of a weight

    def set_up(self, task: Task) -> None:
        self.read_after_step = _names_used_by(task, "after_step", set())
        if any(isinstance(module, nn.SyncBatchNorm) for module in task.modules()):
            raise _refusal("SyncBatchNorm needs all slices at once. Use plain BatchNorm")
        say(f"Each batch is cut in {self.plan.pieces} slices")
        super().set_up(task)

    def wrap(self, phase: TrainedPhase) -> ParallelLoss:
        loss, weights, scaler = phase.batch_loss, phase.weights, phase.scaler
        if with_sparse_gradients(self.task) & set(weights):
            raise _refusal("Sparse gradients have no fixed order of sums. Set sparse=False")
        self.phases += self.steps == 0  # later calls are for the same phases, after a thaw
        self.has_methods |= phase.has_own_method
        return SlicedLoss(self, LossModule(loss, weights, scaler, self.plan, False), weights)

    def begin_step(self, steps_done: int, attributes: Attributes) -> None:
        self.steps, self.steps_done, self.phases_done = self.steps + 1, steps_done, 0
        self.attributes, self.start = attributes, Snapshot.of(self.task, with_buffers=True)
        # By slice. A later phase may read what an earlier one has kept of it, as in a GAN.
        self.states = dict.fromkeys(self.plan.own_pieces(), self.start)
        self.seed("update")
        self.collectives = distributed.collectives_entered()[0] if self.is_watching else 0

    @property
    def is_watching(self) -> bool:
        return self.steps <= WATCHED_STEPS

    def seed(self, purpose: int | str) -> None:
        parts = self.plan.seed, self.steps_done, self.phases_done, purpose
        seeding.seed_all("slice", *parts, device=self.plan.device)

    def go_to(self, number: int) -> None:
        self.states[number].restore()
        self.seed(number)

    @contextmanager
    def one_of_several_passes(self, is_first: bool) -> Iterator[None]:
        """Each gets the same seeds, and sees what the task has changed since the one before."""
        if is_first:
            self.at_first_pass = self.phases_done, dict(self.states)
        later = self.phases_done, self.states
        self.phases_done, self.states = self.at_first_pass[0], dict(self.at_first_pass[1])
        if self.phases_done == 0:  # no slice has anything of its own yet
            self.start = Snapshot.of(self.task, with_buffers=True)
            self.states = dict.fromkeys(self.states, self.start)
        elif changed := self.between_passes.changes():
            raise _refusal(f"gradients() changes {changed[0].name} in a later phase. Take that out")
        yield
        if not is_first:
            self.phases_done, self.states = later

    def each_from_the_same_state(self) -> Iterator[int]:
        """Yields the number of each of this rank's slices, once all is ready for it."""
        own, all_weights = self.plan.own_pieces(), dict(self.task.named_parameters("task"))
        # Copying the weights is costly, and few losses change them.
        copies_weights = self.is_watching or self.loss_changes_weights
        weights = after_first = Snapshot(all_weights if copies_weights else {})
        sums = checksums([] if copies_weights else all_weights.values())
        statistics = {id(each) for m in self.task.modules() for each in running_statistics(m)}

        outcomes, caches, changed_weights = [], {}, False
        for number in own:
            if number > own.start or self.phases_done:
                self.states[number].restore()
                weights.restore()
            self.seed(number)
            yield number
            of_weights = weights.changes()
            outcome, cached = self._outcome(self.start.changes(statistics))
            outcomes.append(outcome | {each.name: fingerprint(each.value) for each in of_weights})
            changed_weights |= bool(of_weights)
            if number == own.start:
                caches, after_first = cached, Snapshot(all_weights) if of_weights else weights
            if self.phases > 1 or (number == own.start and len(own) > 1):
                self.states[number] = Snapshot.of(self.task, with_buffers=True)
        if len(own) > 1:
            self.states[own.start].restore()
            after_first.restore()

        self._go_on_from_first_slice(outcomes, caches)
        if not copies_weights:  # `check` reads this, so no step waits for all of the weights
            self.late_change |= ((checksums(all_weights.values()) - sums).abs() > 0).any()
        elif distributed.all_reduce_max([changed_weights])[0]:
            # A layer may set itself up from the run's first batch, and never again.
            self.loss_changes_weights |= self.steps_done > 0
            self.replicas.broadcast_parameters()
        self.phases_done += 1
        if self.phases > 1 and self.has_methods:
            self.between_passes = Snapshot.of(self.task)
        self.seed("update")  # for an optimizer that draws

    def _outcome(self, changes: list[Change]) -> tuple[Outcome, Outcome]:
        """What a slice has left for good, and what it has only cached."""
        kept: Outcome = {}
        cached: Outcome = {}
        for change in changes:
            owner = self.start.objects.get(change.path)
            if change.attribute in STATISTICS and running_statistics(owner):
                continue  # a norm layer has put new ones in place of the old
            outcome = cached if self._is_cache(change) else kept
            outcome[change.name] = self.start.fingerprint(change.value)
        return kept, cached

    def _is_cache(self, change: Change) -> bool:
        """An activation holds no work that could be dropped, unless `after_step` uses it."""
        is_derived = isinstance(change.value, Tensor) and change.value.grad_fn is not None
        is_used_later = re.findall(r"\.(\w+)", change.name)[-1] in self.read_after_step
        return (is_derived or change.name in self.attributes.caches) and not is_used_later

    def _go_on_from_first_slice(self, outcomes: list[Outcome], caches: Outcome) -> None:
        first = outcomes[0]
        distinct = [first, *(outcome for outcome in outcomes if outcome != first)]
        if not distributed.all_equal((distinct, caches)) or len(distinct) > 1:
            everyone = [each for rank in distributed.all_gather_object(distinct) for each in rank]
            names = dict.fromkeys(name for outcome in everyone for name in outcome)
            differing = [name for name in names if len({each.get(name) for each in everyone}) > 1]
            if differing and not self.trainer.rank_zero_buffers:
                fix = "gather()"
                raise work_would_be_dropped("slices", self.steps_done + 1, differing, fix)
            self.attributes.spread_changes_of_rank_zero(self.start)
        self._take_buffers_of_rank_zero()

    def _take_buffers_of_rank_zero(self) -> None:
        if not distributed.connected():
            return
        modules = list(self.task.modules())
        if any(map(torch_private.persistent_buffers, modules)):
            self.replicas.broadcast_buffers(modules)
        for module in filter(has_extra_state, modules):
            module.set_extra_state(_of_rank_zero(module.get_extra_state, self.plan.device))

    def end_step(self) -> None:
        if self.is_watching and distributed.collectives_entered()[0] > self.collectives:
            raise _refusal("The task's own collective sees the ranks. Take it out")

    def check(self, step: int) -> None:
        if distributed.all_reduce_max([self.late_change.item()])[0]:
            raise RunFailed(
                f"The loss has changed a weight by step {step}, though it did not in the first "
                "steps. With trainer.slices, change weights in after_step()."
            )
        super().check(step)


def _of_rank_zero(get_state: Callable[[], Any], device: torch.device) -> Any:
    """It travels by way of the CPU. Every rank would unpickle a tensor on rank 0's GPU."""

    def on_cpu() -> tuple[Any, set[str]]:
        state = get_state()
        moved = {k for k, v in leaves(state).items() if isinstance(v, Tensor) and not v.is_cpu}
        return tree_map(lambda key, part: part.cpu() if key in moved else part, state), moved

    state, moved = distributed.on_rank_zero("sending state", on_cpu)
    return tree_map(lambda key, part: part.to(device) if key in moved else part, state)


def _names_used_by(task: Task, method: str, found: set[str]) -> set[str]:
    """Adds to `found` what this method of the task mentions, and the methods that it calls."""
    function: Any = getattr(type(task), method, None)
    if code := getattr(inspect.unwrap(function), "__code__", None):
        for name in walking.names_in(code) - found:
            found.add(name)
            _names_used_by(task, name, found)
    return found


class SlicedLoss(ParallelLoss):
    def __init__(self, strategy: Slices, module: LossModule, weights: list[nn.Parameter]) -> None:
        self.strategy, self.module, self.weights, plan = strategy, module, weights, strategy.plan
        self.go_to = lambda piece: strategy.go_to(plan.own_pieces()[piece])
        # Two more terms ride with the gradients: the count, and which weights have had a gradient.
        self.used = torch.zeros(len(weights), device=plan.device)
        by_rank = [replace(plan, rank=rank).own_pieces() for rank in range(plan.world_size)]
        self.tree = TreeSum([*weights, module.counter, self.used], by_rank, plan.rank)

    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        receivers, self.unused = [*self.weights, self.module.counter], set(range(len(self.weights)))
        for weight in receivers:
            weight.grad = None
        first = self.strategy.plan.own_pieces().start
        for number in self.strategy.each_from_the_same_state():
            yield batches[number - first]
            gradients = [weight.grad for weight in receivers]
            missing = [place for place, each in enumerate(gradients[:-1]) if each is None]
            self.unused.intersection_update(missing)
            self.used.fill_(1)
            if missing:
                self.used[missing] = 0
            self.tree.add(number, [*gradients, self.used])
            for weight in receivers:
                weight.grad = None

    def __call__(self, batch: Batch) -> tuple[Tensor, Metrics]:
        return without_own_backward(self.module, batch, self.weights)

    def finish_gradients(self) -> None:
        *gradients, count, used = self.tree.total().views
        torch_private.divide_all_(gradients, count.clamp_min(TINY))
        # As in one process, a weight that no slice has reached gets no gradient, and no update.
        is_used = used.tolist() if self.unused else [True] * len(gradients)
        if not any(is_used):  # no slice had a label: a gradient of zero, as under DDP
            is_used = [weight.requires_grad for weight in self.weights]
        for weight, gradient, has_one in zip(self.weights, gradients, is_used, strict=True):
            weight.grad = gradient.detach() if has_one else None

    def keep_to_own_weights(self) -> None:
        self.backward_inputs = list(self.module.parameters())


def _refusal(reason: str) -> Refused:
    return Refused(f"trainer.slices cannot give the same bits here. {reason}, or set it to null.")
