"""A phase's loss as the module that DDP wraps."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..utils import distributed
from ..utils.errors import RunFailed
from ..utils.metrics import Mean
from .data import Batch, Plan
from .task import Loss


class LossModule(nn.Module):
    """The loss must run inside `forward`, or the ranks would drift apart.

    The right gradient is the sum of all totals' gradients over the sum of all counts. The counts
    ride along as the gradient of `counter`, so they need no collective of their own.
    """

    def __init__(self, loss: Callable, weights: list[nn.Parameter], scale: Callable, plan: Plan):
        super().__init__()
        self.weights = nn.ParameterList(weights)
        self.counter = nn.Parameter(torch.zeros((), device=plan.device))
        self.loss: list[Callable] = [loss]  # in a list, so that it never becomes a submodule
        self.scale, self.unit = scale, 1 / plan.batch_size

    def forward(self, batch: Batch, dry_run: bool = False) -> tuple[Tensor, dict[str, Mean]]:
        if dry_run:
            return sum((weight.sum() for weight in self.weights), self.counter) * 0, {}
        means = as_means(self.loss[0](batch))
        total, count = means["loss"].total, means["loss"].detach().count
        return self.scale(total * self.unit) + self.counter * (count * self.unit), means


def as_means(loss: Loss) -> dict[str, Mean]:
    means = dict(loss) if isinstance(loss, Mapping) else {"loss": loss}
    if "loss" not in means or not all(isinstance(mean, Mean) for mean in means.values()):
        raise RunFailed(
            'A loss must return a Mean, or a dict of them that holds "loss". '
            'Use Mean.of(values), with a value for each sample (reduction="none").'
        )
    return means


def wrap(objective: LossModule, find_unused_parameters: bool) -> DistributedDataParallel:
    ddp = DistributedDataParallel(
        objective,
        process_group=distributed.groups.gradients,
        gradient_as_bucket_view=True,
        find_unused_parameters=find_unused_parameters,
    )
    # DDP lays its buckets out anew after its first pass, which changes the order of the sums.
    # Getting that over with here gives a resumed run the bits of an unbroken one.
    for _ in range(2):
        ddp(None, dry_run=True)[0].backward()
        objective.zero_grad()
    return ddp


def check_synced(ddp: DistributedDataParallel) -> None:
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        raise RunFailed(
            "Some parameters got no gradient in this step, so the ranks cannot sync. "
            "Set trainer.find_unused_parameters=true, or freeze them."
        ) from None
