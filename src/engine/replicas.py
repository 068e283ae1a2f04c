"""Sees to it that the ranks' copies of the task are equal, and that no rank's work is dropped.

Equal gradients keep the weights equal. But a task may also write its own samples into a buffer or a
weight. DDP would overwrite that with rank 0's, and so lose the rest. Here it ends the run, unless
`trainer.rank_zero_buffers` accepts it. Only the running statistics of norm layers may differ.
"""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from ..utils import distributed, dtensors, torch_private
from ..utils.errors import RunFailed, first_few
from ..utils.objects import contents
from .task import Task, has_after_step
from .weights import checksums

STATISTICS = ("running_mean", "running_var", "running_std", "num_batches_tracked")
ROUNDING = 1e-5  # of a tensor's largest value. Nodes with other hardware may differ by this much


class Replicas:
    def __init__(self, task: Task, rank_zero_counts: bool) -> None:
        self.task, self.rank_zero_counts = task, rank_zero_counts
        self.steps = 0  # of this launch
        self.sent_in_each_step: list[nn.Module] = []

    def after_step(self) -> None:
        if not distributed.connected():
            return
        self.steps += 1
        if self.steps == 1 or self.rank_zero_counts:  # a step may add buffers
            self.sent_in_each_step = list(filter(self._may_read_other_values, self.task.modules()))
        if self.rank_zero_counts:
            self._take_weights_of_rank_zero()
        if self.sent_in_each_step:
            self.broadcast_buffers(self.sent_in_each_step)

    def _may_read_other_values(self, module: nn.Module) -> bool:
        """Whether its buffers may differ between the ranks, and the next step depend on them."""
        if isinstance(module, torch_private.BatchNormBase):
            # It reads its statistics only in eval mode, as in a teacher that follows the model.
            return not module.training and has_after_step(self.task)
        if self.rank_zero_counts:
            return bool(torch_private.persistent_buffers(module))
        return bool(running_statistics(module))

    def check(self, step: int) -> None:
        """Raises on all ranks, if they differ in a weight or a buffer."""
        if self.rank_zero_counts or not distributed.connected():
            return
        tensors = self._compared_tensors()
        own = {name: contents.digest(tensor) for name, tensor in tensors.items()}
        if distributed.all_equal(own):
            return
        ranks = distributed.all_gather_object(own)
        names = dict.fromkeys(name for digests in ranks for name in digests)
        unequal = [name for name in names if len({digests.get(name) for digests in ranks}) > 1]
        if differing := [name for name in unequal if not _mend_rounding(tensors.get(name))]:
            raise work_would_be_dropped("ranks", step, differing, "gather()")

    def _compared_tensors(self) -> dict[str, Tensor]:
        exempt = {id(each) for m in self.task.modules() for each in running_statistics(m)}
        found: dict[str, Tensor] = dict(self.task.named_parameters("task"))
        for path, module in self.task.named_modules(prefix="task"):
            buffers = torch_private.persistent_buffers(module).items()
            found |= {f"{path}.{name}": buffer for name, buffer in buffers if buffer is not None}
        return {k: v for k, v in found.items() if id(v) not in exempt and contents.has_content(v)}

    def synchronize(self) -> None:
        if distributed.connected():
            self.broadcast_buffers(self.task.modules())
            self._take_weights_of_rank_zero()

    def broadcast(self) -> None:
        if distributed.connected():
            self.broadcast_parameters()
            self.broadcast_buffers(self.task.modules())

    def _dense_parameters(self) -> list[Tensor]:
        dense = (weight for weight in self.task.parameters() if weight.layout == torch.strided)
        return [weight.data for weight in dense if not dtensors.is_dtensor(weight)]

    def broadcast_parameters(self) -> None:
        distributed.broadcast(self._dense_parameters())

    def _take_weights_of_rank_zero(self) -> None:
        if not distributed.all_equal(checksums(self._dense_parameters()).tolist()):
            self.broadcast_parameters()

    def broadcast_buffers(self, modules: Iterable[nn.Module]) -> None:
        holders = list(modules)
        buffers = {
            (number, name): buffer
            for number, module in enumerate(holders)
            for name, buffer in torch_private.persistent_buffers(module).items()
            if buffer is not None and buffer.layout == torch.strided
        }
        forms = {key: (buffer.shape, buffer.dtype) for key, buffer in buffers.items()}
        if not distributed.all_equal(forms):  # a buffer may grow, as a memory bank does
            wanted = distributed.all_gather_object(forms)[0]
            for (number, name), (shape, dtype) in wanted.items():
                if forms.get((number, name)) != (shape, dtype):
                    buffers[number, name] = self.task.steps_done.new_empty(shape, dtype=dtype)
                    holders[number].register_buffer(name, buffers[number, name])
            buffers = {key: buffers[key] for key in wanted}
        distributed.broadcast([buffer.data for buffer in buffers.values()])


def running_statistics(module: object) -> list[Tensor]:
    """Of a norm layer: torch's, or one with such a name, as in batch renormalisation."""
    is_norm = isinstance(module, torch_private.BatchNormBase)
    if isinstance(module, nn.Module) and (is_norm or "norm" in type(module).__name__.lower()):
        buffers = torch_private.persistent_buffers(module)
        return [each for name in STATISTICS if (each := buffers.get(name)) is not None]
    return []


def _mend_rounding(own: Tensor | None) -> bool:
    """A collective. If the ranks' tensors differ by rounding alone, all take rank 0's."""
    form = own is not None and own.layout == torch.strided and own.is_floating_point() and own.shape
    if not distributed.all_equal(form) or form is False:
        return False
    assert own is not None
    first = own.detach().clone(memory_format=torch.contiguous_format)
    distributed.broadcast([first])
    tolerance = ROUNDING * first.nan_to_num(0, 0, 0).abs().max().item()
    is_near = torch.allclose(own, first, rtol=0, atol=tolerance, equal_nan=True)
    if distributed.all_reduce_max([not is_near])[0]:
        return False
    own.data.copy_(first)
    return True


def work_would_be_dropped(who: str, step: int, names: Sequence[str], fix: str) -> RunFailed:
    return RunFailed(
        f"By step {step}, the {who} have left different values in:{first_few(names, 3)}\n"
        f"Only one of the {who} can count, so the work of the others would be dropped. If they "
        f"hold samples, fill them from the whole batch, with {fix}. If they get random numbers, "
        "draw those in after_step(). Or accept the first one's values with "
        "trainer.rank_zero_buffers=true."
    )
