"""`trainer.slices`: the same bits on any number of ranks.

The global batch is cut into a fixed number of slices, and the ranks share these out. Nothing that
happens to a slice depends on the rank that has it:

- Its random numbers follow from the step and its own number.
- It starts from the state that the step began with. What slice 0 leaves in the buffers, such
  as BatchNorm's statistics, is what all ranks go on with.
- Its gradient has a fixed place in one sum, which tree_sum.py works out.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from ...utils import activity, distributed, seeding, torch_private
from ...utils.errors import Refused, RunFailed
from ...utils.logging.console import warn
from ...utils.metrics import Metrics
from .. import python_state
from ..data import Batch, Plan
from ..task import Loss, Task, has_after_step
from ..weights import checksums, with_sparse_gradients
from . import ParallelLoss, Strategy
from .loss_module import TINY, LossModule, without_own_backward
from .replicas import Replicas
from .snapshot import Attributes, Snapshot
from .tree_sum import TreeSum

WATCHED_STEPS = 2  # at each launch's start, in which the task's habits are found out


class Slices(Strategy):
    graph_warmup_steps = 0  # there is no CUDA graph: it could not seed each slice

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.steps = self.steps_done = self.phases_done = 0  # of this launch, the run, this step
        self.loss_changes_weights = False
        self.late_change = torch.zeros((), dtype=torch.bool, device=plan.device)  # of a weight
        self.attributes: dict[int, Attributes] = {}  # by slice, within a step
        self.known_attributes: set[str] = set()  # that steps have changed
        self.checksums: list[float] = []  # of the weights, when the ranks last compared them

    def set_up(self, task: Task) -> None:
        self.task, self.replicas = task, Replicas(task)
        if any(isinstance(module, nn.SyncBatchNorm) for module in task.modules()):
            raise _refusal("SyncBatchNorm needs all slices at once. Use plain BatchNorm")
        with activity.watched("sending the first weights"):
            self.broadcast_weights()

    def wrap(
        self, loss: Callable[[Batch], Loss], weights: list[nn.Parameter], scaler: torch.GradScaler
    ) -> ParallelLoss:
        if with_sparse_gradients(self.task) & set(weights):
            raise _refusal("Sparse gradients have no fixed order of sums. Set sparse=False")
        return SlicedLoss(self, LossModule(loss, weights, scaler, self.plan, False), weights)

    def begin_step(self, steps_done: int) -> None:
        self.steps, self.steps_done, self.phases_done = self.steps + 1, steps_done, 0
        self.seed("update")
        self.collectives = distributed.collectives_entered()[0] if self.is_watching else 0

    @property
    def is_watching(self) -> bool:
        return self.steps <= WATCHED_STEPS

    def seed(self, purpose: int | str) -> None:
        parts = self.plan.seed, self.steps_done, self.phases_done, purpose
        seeding.seed_all("slice", *parts, device=self.plan.device)

    def each_from_the_same_state(self) -> Iterator[int]:
        """Yields the number of each of this rank's slices, once all is ready for it."""
        modules, own = list(self.task.modules()), self.plan.own_slices()
        all_weights: list[Tensor] = list(self.task.parameters())
        # Copying the weights is costly, and few losses change them.
        weights = all_weights if self.is_watching or self.loss_changes_weights else []
        sums = checksums([] if weights else all_weights)
        # A later phase may read what an earlier one has kept of the same slice, as in a GAN.
        if self.phases_done == 0:
            self.attributes = dict.fromkeys(own, Attributes(modules))
        attributes_before = self.attributes[own.start]
        start = Snapshot(modules, weights) if len(own) > 1 or weights else _NOTHING
        after_first, changed = _NOTHING, False
        for number in own:
            self.attributes[number].restore()
            self.seed(number)
            yield number
            self.attributes[number] = Attributes(modules)
            changed = changed or start.differs_in(weights)
            if number == own.start and len(own) > 1:
                after_first = Snapshot(modules, weights)
            (start if number < own[-1] else after_first).restore()
        self.attributes[own.start].restore()
        self._warn_of(self.attributes[own.start].replaced_since(attributes_before))

        if not weights:  # `synchronize` reads this, so no step waits for the device
            self.late_change |= ((checksums(all_weights) - sums).abs() > 0).any()
        elif distributed.all_reduce_max([changed])[0]:
            # A layer may set itself up from the run's first batch, and never again.
            self.loss_changes_weights |= self.steps_done > 0
            self.replicas.broadcast_parameters()
        self._take_state_of_rank_0(modules)
        self.phases_done += 1
        self.seed("update")  # for an optimizer that draws

    def _warn_of(self, replaced: set[str]) -> None:
        """The first step may fill caches, and step_checks.py speaks for the second."""
        if self.steps > WATCHED_STEPS and (new := replaced - self.known_attributes):
            warn(
                f"Step {self.steps_done + 1} changes {min(new)} in Python. Each rank has its own, "
                "and a resumed run starts it anew. If training depends on it, keep it in a buffer.",
                any_rank=True,
            )
        if self.steps > 1:
            self.known_attributes |= replaced

    def _take_state_of_rank_0(self, modules: list[nn.Module]) -> None:
        if not distributed.connected():
            return
        if any(map(torch_private.persistent_buffers, modules)):
            self.replicas.broadcast_buffers(modules)
        for module in filter(python_state.has_extra_state, modules):
            module.set_extra_state(
                distributed.on_rank_zero("sending state", module.get_extra_state)
            )

    def after_step(self) -> None:
        if not distributed.connected():
            return
        if self.is_watching and distributed.collectives_entered()[0] > self.collectives:
            raise _refusal("The task's own collective sees the ranks. Take it out")
        # `after_step` may use what the loss has kept of this rank's first slice.
        if has_after_step(self.task):
            self._take_state_of_rank_0(list(self.task.modules()))
        if self.is_watching or self.replicas.weights_drift:
            self.replicas.undo_drift()

    def synchronize(self) -> None:
        if self.late_change:
            raise RunFailed(
                f"The loss has changed a weight by step {self.steps_done + 1}, though it did not "
                "in the first steps. With trainer.slices, change weights in after_step()."
            )
        if not distributed.connected():
            return
        self._take_state_of_rank_0(list(self.task.modules()))
        before, self.checksums = self.checksums, self.replicas.checksums()
        if distributed.all_equal(self.checksums):
            return
        # Rank 0 alone may change them, in `score` or when it evaluates every batch itself.
        if distributed.all_reduce_max([self.plan.rank > 0 and self.checksums != before])[0]:
            raise RunFailed(
                "The ranks' weights have come to differ, so the run would depend on their number. "
                "With trainer.slices, keep in buffers whatever after_step() takes from the loss."
            )
        self.replicas.broadcast_parameters()

    def broadcast_weights(self) -> None:
        self.replicas.broadcast()


class SlicedLoss(ParallelLoss):
    def __init__(self, strategy: Slices, module: LossModule, weights: list[nn.Parameter]) -> None:
        self.strategy, self.module, self.weights, plan = strategy, module, weights, strategy.plan
        self.logs_shared_values = plan.rank == 0
        # Two more terms ride with the gradients: the count, and which weights have had a gradient.
        self.used = torch.zeros(len(weights), device=plan.device)
        by_rank = [replace(plan, rank=rank).own_slices() for rank in range(plan.world_size)]
        self.tree = TreeSum([*weights, module.counter, self.used], by_rank, plan.rank)

    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        receivers, self.unused = [*self.weights, self.module.counter], set(range(len(self.weights)))
        for weight in receivers:
            weight.grad = None
        first = self.strategy.plan.own_slices().start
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


_NOTHING = Snapshot([], [])


def _refusal(reason: str) -> Refused:
    return Refused(f"trainer.slices cannot give the same bits here. {reason}, or set it to null.")
