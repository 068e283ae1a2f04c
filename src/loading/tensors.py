"""The fast path: samples that live on the device, and are augmented many batches at a time."""

from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, TensorDataset

from ..engine.data import Batch, Plan, Split
from ..utils import devices, seeding
from ..utils.errors import Refused
from .sampling import Draw

SIZE_LIMIT = 8 * 2**30  # bytes of one split, on every rank's device
CHUNK_ELEMENTS = 2**22  # prepared at once, so that a step costs few kernel launches
CHUNK_STEPS = 32

Transform = Callable[[Tensor], Tensor]


class TensorSplit(Split):
    """Batches are tuples of the tensors' rows. Both transforms see the first tensor alone.

    `augment` must treat each sample on its own. It sees global batches, so what it draws does
    not depend on the number of ranks.
    """

    size: int

    def __init__(
        self,
        *tensors: Tensor,
        augment: Transform | None = None,
        convert: Transform | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.tensors, self.size, self.weights = tensors, len(tensors[0]), weights
        self.augment, self.convert = augment, convert
        taken = sum(tensor.nbytes for tensor in tensors)
        if taken > SIZE_LIMIT:
            raise Refused(
                f"A split of {taken / 2**30:.1f} GiB is past the {SIZE_LIMIT >> 30} GiB limit for "
                "data on the device. Serve it from a Dataset of your own, with data=dataset."
            )

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        self._move(plan.device)
        per_step = plan.batch_size * self.tensors[0][0].numel()
        steps = max(1, min(CHUNK_STEPS, CHUNK_ELEMENTS // per_step))
        # Chunks begin at fixed steps, so a resumed run draws what an unbroken one does.
        first_chunk, skip = divmod(start, steps)
        order = plan.train_indices(self.size, first_chunk * steps, self.weights)
        for chunk in count(first_chunk):
            indices = torch.from_numpy(np.stack(list(islice(order, steps))))
            seeding.seed_all("augment", plan.seed, chunk, device=plan.device)
            yield from islice(self._prepare(indices, plan), skip, None)
            skip = 0

    def drawn_batches(self, plan: Plan, draws: Iterator[Draw]) -> Iterator[list[Batch]]:
        self._move(plan.device)
        for draw in draws:
            seeding.seed_all("augment", plan.seed, draw.step, device=plan.device)
            yield from self._prepare(torch.from_numpy(draw.indices)[None], plan)

    def as_dataset(self) -> Dataset:
        whole: Any = TensorDataset(*(tensor.cpu() for tensor in self.tensors))
        if len(self.tensors) > 1:
            whole.targets = whole.labels = whole.tensors[1]
        return whole

    def _prepare(self, indices: Tensor, plan: Plan) -> Iterator[list[Batch]]:
        """`indices` has a row for each step."""
        if devices.has_streams(plan.device):  # so that the copy does not wait for the GPU
            indices = indices.pin_memory().to(plan.device, non_blocking=True)
        indices = indices.to(plan.device)
        shares = plan.shares(indices.shape[1])
        own = slice(shares[0].start, shares[-1].stop)
        own_indices = indices[:, own].flatten()
        if self.augment is None:
            inputs = self.tensors[0].index_select(0, own_indices)
        else:
            inputs = self.augment(self.tensors[0].index_select(0, indices.flatten()))
            inputs = inputs.unflatten(0, indices.shape)[:, own].flatten(0, 1)
        rest = [tensor.index_select(0, own_indices) for tensor in self.tensors[1:]]
        sizes = [share.stop - share.start for share in shares] * len(indices)
        if devices.is_accelerator(plan.device):
            pieces: Iterator[Tensor] = iter(self._converted(inputs).split(sizes))
        else:  # each just before its step, which then finds it in the CPU's cache
            pieces = map(self._converted, inputs.split(sizes))
        batches: Iterator[Batch] = zip(pieces, *(c.split(sizes) for c in rest), strict=True)
        return (list(islice(batches, len(shares))) for _ in range(len(indices)))

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        self._move(plan.device)
        for indices in plan.eval_indices(self.size):
            # Copies, in case a task changes its batch in place.
            inputs, *rest = (t[indices.start : indices.stop].clone() for t in self.tensors)
            yield len(indices), (self._converted(inputs), *rest)

    def _converted(self, inputs: Tensor) -> Tensor:
        return inputs if self.convert is None else self.convert(inputs)

    def _move(self, device: torch.device) -> None:
        self.tensors = tuple(devices.fit_for(device, each).to(device) for each in self.tensors)
