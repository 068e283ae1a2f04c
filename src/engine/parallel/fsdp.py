"""`trainer.strategy=fsdp`: each rank keeps a shard of the weights, gradients and optimizer state.

torch's FSDP2 gathers a block's weights just before it runs, and frees them right after. This file
has the step. sharding.py has the set-up, and whole_weights.py has validation and callbacks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...utils import distributed, dtensors, torch_private
from ...utils.errors import RunFailed
from ...utils.metrics import Metrics
from ..attributes import Attributes
from ..config import TrainerConfig
from ..data import Batch, NoSamples, Plan
from ..task import Loss, Task
from . import ParallelLoss, shard_updates, sharding
from .ddp import DDP
from .lockstep import Lockstep, Post
from .loss_module import TINY, LossModule, zero_gradients
from .unit_checks import UnitChecks

COMPARE_EVERY = 50  # steps; how often the values of the weights show whether a loss changes them


class FSDP(DDP):
    """Seeds, buffers and the weights that stay whole are handled as DDP handles them."""

    def __init__(self, trainer: TrainerConfig, plan: Plan, task: Task) -> None:
        """Shards `task`. That replaces its weights, so it must come before `task.phases()`."""
        super().__init__(trainer, plan)
        self.shard_ranks = trainer.ranks_in_a_copy(plan.world_size)
        units = sharding.shard(task, plan.device, self.shard_ranks)
        self.root = units[-1][1]
        names = [sharding.described(name) for name, _, _ in units]
        self.lockstep = Lockstep(names, list(sharding.places_of(task)))
        self.checks = [
            UnitChecks(number, module, places, self.lockstep)
            for number, (_, module, places) in enumerate(units)
        ]
        self.hooked: set[Tensor] = set()
        self.updating = ExitStack()  # open from a phase's gradients to the next loss

    def set_up(self, task: Task) -> None:
        sharding.check_hooks(task)  # `phases` may have added some
        self.names = {weight: name for name, weight in task.named_parameters()}
        super().set_up(task)

    def wrap(
        self, loss: Callable[[Batch], Loss], weights: list[nn.Parameter], scaler: torch.GradScaler
    ) -> ParallelLoss:
        # FSDP sets a shard's gradient itself, so this hook runs only if the loss uses the shard.
        for weight in filter(dtensors.is_dtensor, set(weights) - self.hooked):
            weight.register_hook(partial(_used_outside_its_block, self.names[weight]))
            self.hooked.add(weight)
        return FSDPLoss(self, LossModule(loss, [], scaler, self.plan, False), weights)

    def begin_step(self, steps_done: int, attributes: Attributes) -> None:
        super().begin_step(steps_done, attributes)
        for checks in self.checks:
            checks.compares_values = self.replicas.steps < 2 or steps_done % COMPARE_EVERY == 0

    def around_step(self) -> AbstractContextManager:
        return self.updating

    def synchronize(self) -> None:
        super().synchronize()
        has_copies = self.shard_ranks < self.plan.world_size
        if has_copies and sharding.copies_differ(self.task, self.shard_ranks):
            raise RunFailed(
                "The task or the optimizer changes the weights differently on each rank, so the "
                "copies of the model have drifted apart. Set trainer.shard_ranks=null."
            )


class FSDPLoss(ParallelLoss):
    """The count is the gradient of a counter, as under DDP: see loss_module.py."""

    def __init__(self, fsdp: FSDP, module: LossModule, weights: list[nn.Parameter]) -> None:
        self.root, self.lockstep, self.names = fsdp.root, fsdp.lockstep, fsdp.names
        self.module, self.weights, self.updating = module, weights, fsdp.updating
        self.whole = [weight for weight in weights if not dtensors.is_dtensor(weight)]
        self.others = list(self.names.keys() - set(weights))
        self.posts: list[Post] = []

    def keep_to_own_weights(self) -> None:
        """`backward(inputs=...)` cannot name FSDP's copies, so `micro_batches` sees to this."""

    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        self.updating.close()
        self.lockstep.begin(self.posts)
        self.module.counter.grad = None
        kept = [weight.grad for weight in self.others]
        for weight in self.others:
            weight.grad = None
        yield from batches  # each is reduced at once, or a rank would hold the whole gradient
        for weight, gradient in zip(self.others, kept, strict=True):
            weight.grad = gradient

    def __call__(self, batch: Batch) -> tuple[Tensor, Metrics]:
        if batch is NoSamples:
            raise RunFailed(
                "All of this rank's samples in the step are None or unreadable, but FSDP needs "
                "every rank to run the model. Raise data.batch_size, or take those samples out."
            )
        metrics: Metrics = {}

        def compute_loss() -> Tensor:
            loss, measured = self.module(batch)
            metrics.update(measured)
            return loss

        self.lockstep.is_in_loss = True
        loss = self.root(compute_loss)
        self.lockstep.is_in_loss = False
        for name, metric in metrics.items():
            if dtensors.is_dtensor(metric.total):
                _used_outside_its_block(f"a weight for {name!r}")
        return loss, metrics

    def finish_gradients(self) -> None:
        self.posts = self.lockstep.finish([self.names[w] for w in self.whole if w.grad is None])
        count = self.module.counter.grad
        for tensor in (count, *(weight.grad for weight in self.whole)):
            if tensor is not None:
                dist.all_reduce(tensor, group=distributed.groups.gradients)

        gradients = [dtensors.local(w.grad) for w in self.weights if w.grad is not None]
        if not gradients:
            zero_gradients(self.weights)
        assert count is not None
        torch_private.divide_all_(gradients, count.clamp_min(TINY))
        self.updating.enter_context(shard_updates.updating())


def _used_outside_its_block(weight: str, _: object = None) -> NoReturn:
    raise RunFailed(
        f"The loss uses {weight} outside the forward() of its block, where FSDP has only a shard "
        "of it. Call the block itself, or give the model a method fsdp_blocks() that lists only "
        "the modules that are called."
    )
