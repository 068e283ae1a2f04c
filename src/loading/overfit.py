"""`debug=overfit`: the first training batch, again and again, for training and validation."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

from ..engine.data import Batch, Data, Plan, Split, size_of, validation_splits


class _FirstBatch(Split):
    def __init__(self, source: Split, size: int) -> None:
        self.source, self.size = source, size

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        first = next(self.source.train_batches(replace(plan, num_workers=0), 0))
        return map(copy.deepcopy, repeat(first))  # in case the task changes its batch

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        if plan.rank == 0:
            whole = replace(plan, world_size=1, accumulate=1, pieces=None)
            (batch,) = next(self.train_batches(whole, 0))
            yield size_of(batch, plan.batch_size), batch


def one_batch(data: Data, batch_size: int) -> Data:
    split = _FirstBatch(data.splits["train"], batch_size)
    names = validation_splits(data) or ["val"]  # whichever of them the config monitors
    return replace(data, splits=dict.fromkeys(["train", *names], split))
