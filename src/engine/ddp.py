"""DistributedDataParallel (DDP): each rank has the whole model, and the ranks add up gradients.

A single process takes the same path, without the DDP wrapper. loss_module.py has the module that
DDP wraps, and explains how the gradient stays right when the ranks' counts differ.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..utils import activity, distributed, seeding, torch_private
from ..utils.errors import Refused, RunFailed, first_few
from ..utils.gradient_wait import GradientWait
from ..utils.metrics import Metrics
from .attributes import Attributes
from .batch_loss import BatchLoss
from .config import TrainerConfig
from .data import Batch, NoSamples, Plan
from .loss_module import TINY, LossModule, ParallelLoss, without_own_backward, zero_gradients
from .phases import TrainedPhase
from .replicas import Replicas
from .task import Task, has_after_step
from .weights import take_shapes, with_sparse_gradients


class MakeTask(Protocol):
    def __call__(self, device: torch.device, *, blank: bool = False) -> Task:
        """Builds the task. A `blank` one fetches no pretrained weights, and sees no batch."""


class DDP:
    """The strategy: how the ranks share one task. An extra may subclass it, for another way.

    Every rank makes the same calls, in the same order.
    """

    keeps_weights_whole = True  # so any rank can use the task without the others

    def __init__(self, trainer: TrainerConfig, plan: Plan) -> None:
        self.trainer, self.plan = trainer, plan
        self.seeds_inside_step = True
        self.to_allow_gather = "trainer.accumulate=1" if plan.accumulate > 1 else ""

    # ---- Before training

    def build_task(self, make: MakeTask, saved: Mapping[str, Any] | None) -> Task:
        """The task on this rank's device, with room for the checkpoint `saved`."""
        task = make(self.plan.device)
        if saved:
            take_shapes(task, saved)
        return task

    def set_up(self, task: Task) -> None:
        """Called before any optimizer is built. Gives all ranks the same start."""
        self.task = task
        if self.trainer.sync_batchnorm and self.plan.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(task)
        self.replicas = Replicas(task, self.trainer.rank_zero_buffers)
        with activity.watched("sending the first weights"):
            self.replicas.broadcast()

    def wrap(self, phase: TrainedPhase) -> ParallelLoss:
        """Called for each phase, and again whenever more of its weights start to train."""
        loss, weights, scaler = phase.batch_loss, phase.weights, phase.scaler
        sparse = with_sparse_gradients(self.task)
        if self.trainer.clip_norm is not None and sparse & set(weights):
            raise Refused(
                "torch cannot clip sparse gradients. Set trainer.clip_norm=null, or give the "
                "embeddings sparse=False."
            )
        # A method may take the gradients of losses that reach only some of the weights.
        unused = self.trainer.find_unused_parameters or phase.gradients is not None
        return DDPLoss(loss, weights, self.task, scaler, self.plan, unused)

    # ---- In a step

    def begin_step(self, steps_done: int, attributes: Attributes) -> None:
        """Seeds dropout and other noise from the step, so that a resumed run repeats them."""
        self.steps_done = steps_done
        self._seed("step", self.plan.rank)

    def _seed(self, purpose: str, *parts: int | str) -> None:
        plan = self.plan
        seeding.seed_all(purpose, plan.seed, self.steps_done, *parts, device=plan.device)

    def in_step(self) -> AbstractContextManager:
        return distributed.refusing_gather(self.to_allow_gather)

    @contextmanager
    def same_noise(self, purpose: str) -> Iterator[None]:
        """Inside, all ranks draw the same random numbers. Afterwards, each goes on with its own."""
        if not self.seeds_inside_step:
            yield
            return
        with seeding.preserved(self.plan.device):
            self._seed("update", purpose)
            yield

    def one_of_several_passes(self, is_first: bool) -> AbstractContextManager:
        """Goes around each backward pass of a phase that may take several."""
        return nullcontext()

    def seed_after_step(self) -> None:
        """If the task's `after_step` changes the weights at random, all ranks draw the same."""
        if self.seeds_inside_step and self.plan.world_size > 1 and has_after_step(self.task):
            self._seed("after step")

    def end_step(self) -> None:
        """Makes equal whatever the next step reads."""
        self.replicas.after_step()

    # ---- Between steps

    def check(self, step: int) -> None:
        """Ends the run if the steps so far have set the ranks' weights or buffers apart."""
        self.replicas.check(step)

    def synchronize(self) -> None:
        """Makes all weights and buffers equal, before they are scored or saved."""
        self.replicas.synchronize()

    def state_dict(self) -> dict[str, Any]:
        """Its own entries of a checkpoint. `build_task` gets them back."""
        return {}

    def whole_weights(self, task: Task, with_gradients: bool = False) -> AbstractContextManager:
        """Inside, each rank can use the task at its own pace. Under DDP, it always can."""
        return nullcontext()


class DDPLoss(ParallelLoss):
    def __init__(
        self,
        loss: BatchLoss,
        weights: list[nn.Parameter],
        task: Task,
        scaler: torch.GradScaler,
        plan: Plan,
        find_unused_parameters: bool,
    ) -> None:
        self.loss, self.weights, sparse = loss, weights, with_sparse_gradients(task)
        self.names = {weight: name for name, weight in task.named_parameters()}
        self.dense = [weight for weight in weights if weight not in sparse]
        self.sparse = [weight for weight in weights if weight in sparse]
        needs_every_gradient = distributed.connected() and not find_unused_parameters
        self.module = LossModule(loss, self.dense, scaler, plan, needs_every_gradient)
        norms = [module for module in task.modules() if isinstance(module, nn.SyncBatchNorm)]
        self.syncs_norms = bool(norms) and distributed.connected()
        self.norms_without_group = [norm for norm in norms if norm.process_group is None]
        self.gathers = distributed.groups.gathers  # by earlier runs in this process
        self.ddp = None
        if distributed.connected():
            with activity.watched("setting up DDP"):
                self.ddp = _wrap_in_ddp(self.module, find_unused_parameters)
        self.wait = GradientWait(self.dense[0]) if self.ddp and self.dense else None
        self.uses_counter = self.ddp is not None or plan.accumulate > 1 or scaler.is_enabled()

    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        self.module.counter.grad = None
        # SyncBatchNorm communicates beside DDP, and NCCL may deadlock if they use two groups.
        for norm in self.norms_without_group:
            norm.process_group = distributed.groups.gradients
        for batch in batches[:-1]:  # these gradients only add up on this rank
            with self.ddp.no_sync() if self.ddp else nullcontext():
                yield batch
        with self.wait.measured() if self.wait else nullcontext():
            yield batches[-1]  # DDP's all-reduce runs during this backward pass
        for norm in self.norms_without_group:  # a module with a group cannot be copied
            norm.process_group = None

    def __call__(self, batch: Batch) -> tuple[Tensor, Metrics]:
        if batch is NoSamples and (distributed.groups.gathers > self.gathers or self.syncs_norms):
            raise RunFailed(
                "All of this rank's samples in the step are None or unreadable, but gather() and "
                "SyncBatchNorm need every rank. Raise data.batch_size, or take those samples out."
            )
        if self.uses_counter:
            return without_own_backward(self.ddp or self.module, batch, self.weights)
        # This batch is the global one, so its count is already known.
        loss, metrics = self.loss(batch)
        total, count = self.module.total_of(loss), loss.count
        if isinstance(count, Tensor):
            return total / count.detach().clamp_min(TINY), metrics
        return total / max(count, TINY), metrics

    def finish_gradients(self) -> None:
        if self.ddp and torch_private.has_unsynced_gradients(self.ddp):
            unused = [self.names[weight] for weight in self.dense if weight.grad is None]
            raise RunFailed(
                "Some parameters got no gradient in this step, so DDP cannot sync the ranks. "
                "Freeze them from the start, or set trainer.find_unused_parameters=true:"
                + first_few(unused, 3)
            )
        if self.ddp:
            for weight in self.sparse:
                _average_sparse_gradient(weight)
        gradients = [weight.grad for weight in self.weights if weight.grad is not None]
        if not gradients:
            zero_gradients(self.dense)
        count = self.module.counter.grad
        if self.uses_counter and count is not None:
            torch_private.divide_all_(gradients, count.clamp_min(TINY))

    def keep_to_own_weights(self) -> None:
        self.backward_inputs = [*self.module.parameters(), *self.sparse]


def _average_sparse_gradient(weight: nn.Parameter) -> None:
    """NCCL has no sparse all-reduce, so these go through the CPU."""
    own = None if weight.grad is None else weight.grad.cpu()
    found = [gradient for gradient in distributed.all_gather_object(own) if gradient is not None]
    if found:
        weight.grad = (sum(found[1:], found[0]) / distributed.world_size()).to(weight.device)


def _wrap_in_ddp(module: LossModule, find_unused_parameters: bool) -> DistributedDataParallel:
    ddp = DistributedDataParallel(
        module,
        process_group=distributed.groups.gradients,
        gradient_as_bucket_view=True,
        find_unused_parameters=find_unused_parameters,
    )
    # DDP sends gradients in buckets, and rearranges these after its first pass. That changes the
    # order of the sums. Doing it now gives a resumed run the same bits as an unbroken one.
    for _ in range(2):
        ddp(None, only_zeros_for=[*module.weights])[0].backward()
        module.zero_grad()
    return ddp
