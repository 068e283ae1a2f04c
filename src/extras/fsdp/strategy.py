"""FSDP in place of DDP.

torch's FSDP2 gathers a block's weights just before it runs, and frees them right after. This file
has the step. sharding.py has the set-up, and whole_weights.py has validation and callbacks.
"""

import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor, nn

from ...engine.attributes import Attributes
from ...engine.config import TrainerConfig
from ...engine.data import Batch, Data, NoSamples, Plan
from ...engine.ddp import DDP, MakeTask
from ...engine.loss_module import TINY, LossModule, ParallelLoss, zero_gradients
from ...engine.phases import TrainedPhase
from ...engine.task import Task
from ...engine.weights import by_name, lazy, take_shapes
from ...runner import sections
from ...runner.config import Config
from ...runner.sections import CPU
from ...utils import distributed, dtensors, torch_private
from ...utils.errors import RunFailed
from ...utils.logging.console import say, warn
from ...utils.metrics import Metrics
from . import hollow, shard_updates, sharding
from .lockstep import Lockstep, Post
from .unit_checks import UnitChecks
from .whole_weights import whole_weights

COMPARE_EVERY = 50  # steps; how often the values of the weights show whether a loss changes them
ON_SHARDS = (
    "Under FSDP, a block's weights are whole only inside its own forward(). Elsewhere they are "
    "shards, which not all code can handle. If this is the loss, give the model a method "
    "fsdp_blocks() that lists only the modules that it calls. If it is the optimizer, choose "
    "another."
)


class FSDP(DDP):
    """Seeds, buffers and the weights that stay whole are handled as DDP handles them."""

    keeps_weights_whole = False

    def __init__(self, trainer: TrainerConfig, plan: Plan, shard_ranks: int) -> None:
        super().__init__(trainer, plan)
        self.shard_ranks = shard_ranks

    def build_task(self, make: MakeTask, saved: Mapping[str, Any] | None) -> Task:
        task = hollow.on_other_ranks(partial(make, CPU), partial(make, CPU, blank=True))
        if saved:
            take_shapes(task, saved)
            sharding.check_not_pruned(task, by_name(saved))
        self._shard(task)
        return task

    def _shard(self, task: Task) -> None:
        units = sharding.shard(task, self.plan.device, self.shard_ranks)
        count = len(units) - 1
        say(f"FSDP shards {count} blocks and the rest of the weights over {self.shard_ranks} ranks")
        if not count:
            warn("With no blocks, each step gathers all weights. Give the model fsdp_blocks().")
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

    def wrap(self, phase: TrainedPhase) -> ParallelLoss:
        loss, weights, scaler = phase.batch_loss, phase.weights, phase.scaler
        # FSDP sets a shard's gradient itself, so this hook runs only if the loss uses the shard.
        for weight in filter(dtensors.is_dtensor, set(weights) - self.hooked):
            weight.register_hook(partial(_used_outside_its_block, self.names[weight]))
            self.hooked.add(weight)
        return FSDPLoss(self, LossModule(loss, [], scaler, self.plan, False), weights)

    def begin_step(self, steps_done: int, attributes: Attributes) -> None:
        super().begin_step(steps_done, attributes)
        for checks in self.checks:
            checks.compares_values = self.replicas.steps < 2 or steps_done % COMPARE_EVERY == 0

    @contextmanager
    def in_step(self) -> Iterator[None]:
        with super().in_step(), self.updating, _explaining_shards():
            yield

    @contextmanager
    def same_noise(self, purpose: str) -> Iterator[None]:
        """Code in here gets the shards, perhaps before the phase's first backward pass."""
        self.updating.close()
        self.updating.enter_context(shard_updates.updating())
        with super().same_noise(purpose):
            yield

    def whole_weights(self, task: Task, with_gradients: bool = False) -> AbstractContextManager:
        return whole_weights(task, with_gradients=with_gradients)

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


@contextmanager
def _explaining_shards() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if re.search("DTensor|torch/distributed/tensor/", traceback.format_exc()):
            error.add_note(ON_SHARDS)
        raise


def check_without_weights(config: Config, data: Data) -> None:
    """A model that needs sharding would fill a login node's memory, so no batch is tried."""
    with hollow.without_values():
        task = sections.task(config, data.info, CPU, restoring=True)
    if not lazy(task):
        sharding.check(task)
    sections.callbacks(config, data.info)
