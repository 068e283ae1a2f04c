"""A map-style Dataset as a split. Every sample has its own seed, so workers change nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, default_collate

from ...engine.data import Batch, Plan, Split
from ...utils import seeding
from .loading import LoadError, load
from .samples import BatchMaker, size_of, transformed

Part = list[tuple[int, int]]  # of each sample in a batch: its place in the run, and its index
HOW_TO_SKIP = "If a few samples cannot be read, data.skip_unreadable=N leaves up to N of them out."


class IndexedSplit(Split):
    size: int

    def __init__(
        self,
        dataset: Any,
        indices: Sequence[int] | np.ndarray | None = None,
        transform: Callable | None = None,
        collate: Callable | None = None,
        weights: np.ndarray | None = None,
    ) -> None:
        self.dataset, self.transform, self.weights = dataset, transform, weights
        self.collate = collate or default_collate
        self.indices = range(len(dataset)) if indices is None else indices
        self.size = len(self.indices)

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        def requests() -> Iterator[list[Part]]:
            for step, batch in enumerate(self.order(plan, start), start):
                samples = list(enumerate(batch.tolist(), step * plan.batch_size))
                yield [samples[share] for share in plan.shares()]

        reader = _Reader(self, ("train", plan.seed), plan)
        return load(reader, requests(), plan, plan.num_workers)

    def order(self, plan: Plan, start: int) -> Iterator[np.ndarray]:
        return plan.train_indices(self.size, start, self.weights)

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        requests = [[[(i, i) for i in batch]] for batch in plan.eval_indices(self.size)]
        workers = min(plan.num_workers, len(requests))
        batches = load(_Reader(self, ("evaluate",), plan), requests, plan, workers)
        for (batch,), (part,) in zip(batches, requests, strict=True):
            yield size_of(batch, len(part)), batch

    def sample(self, index: int) -> Any:
        position = int(self.indices[index])
        if position < 0:  # a gap: the file is gone, or the sample is left out
            return None
        return transformed(self.dataset[position], self.transform)

    def name(self, index: int) -> str:
        return f"Sample {self.paths[index] if self.paths else self.indices[index]}"


class _Reader(Dataset):
    def __init__(self, split: IndexedSplit, purpose: tuple, plan: Plan) -> None:
        self.split, self.purpose, self.plan = split, purpose, plan

    def __getitem__(self, request: list[Part]) -> list[Batch] | LoadError:
        split, batches, index = self.split, [], 0
        try:
            for part in request:
                maker = BatchMaker(split.collate, self.plan.skip_unreadable > 0)
                for place, index in part:
                    seeding.seed_all("sample", *self.purpose, place)
                    maker.add(split.sample, index, split.name)
                batches.append(maker.batch())
        except Exception as error:
            where = f"Rank {self.plan.rank}, loading sample {split.indices[index]},"
            return LoadError(error, where, advice=HOW_TO_SKIP)
        return batches
