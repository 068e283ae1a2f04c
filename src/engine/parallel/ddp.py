"""DistributedDataParallel (DDP): each rank has the whole model, and the ranks add up gradients.

A single process takes the same path, without the DDP wrapper.
"""

from collections.abc import Callable, Iterator
from contextlib import nullcontext

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ...utils import distributed, torch_private
from ...utils.errors import RunFailed
from ...utils.metrics import Mean
from .. import weights as task_weights
from ..config import TrainerConfig
from ..data import Batch, Plan
from ..task import Loss, Task, as_means
from . import ParallelLoss, Strategy

TINY = 1e-12  # in place of a count of zero, which then gives a gradient of zero


class DDP(Strategy):
    def __init__(self, trainer: TrainerConfig, plan: Plan) -> None:
        self.trainer, self.plan = trainer, plan
        # DDP reads timers back from the GPU during its first ten passes.
        self.graph_warmup_steps = 11 if distributed.connected() else 3
        self.read_in_training: list[nn.Module] = []  # modules whose buffers a step depends on

    def set_up(self, task: Task) -> None:
        self.task = task
        if not distributed.connected():
            return
        if self.trainer.sync_batchnorm and self.plan.world_size > 1:
            nn.SyncBatchNorm.convert_sync_batchnorm(task)
        self.broadcast_weights()
        # BatchNorm does not read its statistics in training, so they can wait for `synchronize`.
        self.read_in_training = [
            module
            for module in task.modules()
            if torch_private.persistent_buffers(module)
            and not isinstance(module, torch_private.BatchNormBase)
        ]

    def wrap(
        self, loss: Callable[[Batch], Loss], weights: list[nn.Parameter], scaler: torch.GradScaler
    ) -> ParallelLoss:
        return DDPLoss(loss, weights, scaler, self.plan, self.trainer.find_unused_parameters)

    def after_step(self) -> None:
        modules = self.read_in_training
        distributed.broadcast([b for m in modules for b in torch_private.persistent_buffers(m)])

    def synchronize(self) -> None:
        distributed.broadcast(task_weights.buffers(self.task))

    def broadcast_weights(self) -> None:
        tensors = (*self.task.parameters(), *task_weights.buffers(self.task))
        distributed.broadcast([tensor.data for tensor in tensors])


class LossModule(nn.Module):
    """The module that DDP wraps. DDP syncs only gradients that come from its module's `forward`.

    Plain DDP averages the ranks' mean losses. That is wrong if their counts differ, as with uneven
    batches or padded tokens. The right gradient is

        sum of all ranks' gradients of `total`  /  sum of all ranks' `count`.

    To get the second sum, we add `counter * count` to the loss. `counter` is always 0, so the loss
    stays as it is, but the gradient of `counter` is exactly `count`. DDP adds that up like any
    other gradient, in the same all-reduce. It also divides both sums by the number of ranks, which
    cancels in the quotient.
    """

    def __init__(
        self, loss: Callable, weights: list[nn.Parameter], scaler: torch.GradScaler, plan: Plan
    ) -> None:
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.counter = nn.Parameter(torch.zeros((), device=plan.device))
        self.loss: list[Callable] = [loss]  # in a list, so that it never becomes a submodule
        self.scaler = scaler
        self.unit = 1 / plan.batch_size  # cancels too, and keeps the sums small enough for fp16

    def forward(self, batch: Batch, dry_run: bool = False) -> tuple[Tensor, dict[str, Mean]]:
        if dry_run:
            return sum((weight.sum() for weight in self.weights), self.counter) * 0, {}
        means = as_means(self.loss[0](batch))
        total, count = means["loss"].total, means["loss"].detach().count
        return self.scaler.scale(total * self.unit) + self.counter * (count * self.unit), means


class DDPLoss(ParallelLoss):
    def __init__(
        self,
        loss: Callable[[Batch], Loss],
        weights: list[nn.Parameter],
        scaler: torch.GradScaler,
        plan: Plan,
        find_unused_parameters: bool,
    ) -> None:
        self.loss, self.weights = loss, weights
        self.module = LossModule(loss, weights, scaler, plan)
        self.ddp = None
        if distributed.connected():
            self.ddp = _wrap_in_ddp(self.module, find_unused_parameters)
        self.uses_counter = self.ddp is not None or plan.accumulate > 1 or scaler.is_enabled()

    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        self.module.counter.grad = None
        for batch in batches[:-1]:  # these gradients only add up on this rank
            with self.ddp.no_sync() if self.ddp else nullcontext():
                yield batch
        yield batches[-1]  # DDP's all-reduce runs during this backward pass

    def __call__(self, batch: Batch) -> tuple[Tensor, dict[str, Mean]]:
        if self.uses_counter:
            return (self.ddp or self.module)(batch)
        # This batch is the global one, so its count is already known.
        means = as_means(self.loss(batch))
        total, count = means["loss"].total, means["loss"].count
        if isinstance(count, Tensor):
            return total / count.detach().clamp_min(TINY), means
        return total / max(count, TINY), means

    def finish_gradients(self) -> None:
        if self.ddp and torch_private.has_unsynced_gradients(self.ddp):
            raise RunFailed(
                "Some parameters got no gradient in this step, so DDP cannot sync the ranks. "
                "Set trainer.find_unused_parameters=true, or freeze them."
            )
        count = self.module.counter.grad
        if count is not None:
            gradients = [weight.grad for weight in self.weights if weight.grad is not None]
            torch_private.divide_all_(gradients, count.clamp_min(TINY))

    def keep_to_own_weights(self) -> None:
        self.backward_inputs = list(self.module.parameters())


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
        ddp(None, dry_run=True)[0].backward()
        module.zero_grad()
    return ddp
