"""A map-style Dataset as a split. Every sample has its own seed, so workers change nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, default_collate

from ...engine.data import Batch, Plan, Split
from ...utils import seeding
from .loading import LoadError, load

Part = list[tuple[int, int]]  # of each sample in a batch: its place in the run, and its index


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
            for step, batch in enumerate(plan.train_indices(self.size, start, self.weights), start):
                samples = list(enumerate(batch.tolist(), step * plan.batch_size))
                yield [samples[share] for share in plan.shares()]

        reader = _Reader(self, ("train", plan.seed), plan.rank)
        return load(reader, requests(), plan, plan.num_workers)

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        requests = [[[(i, i) for i in batch]] for batch in plan.eval_indices(self.size)]
        workers = min(plan.num_workers, len(requests))
        batches = load(_Reader(self, ("evaluate",), plan.rank), requests, plan, workers)
        for (batch,), (part,) in zip(batches, requests, strict=True):
            yield len(part), batch

    def sample(self, index: int) -> Any:
        sample = self.dataset[int(self.indices[index])]
        return sample if self.transform is None else self.transform(sample)


class _Reader(Dataset):
    def __init__(self, split: IndexedSplit, purpose: tuple, rank: int) -> None:
        self.split, self.purpose, self.rank = split, purpose, rank

    def __getitem__(self, request: list[Part]) -> list[Batch] | LoadError:
        batches, index = [], 0
        try:
            for part in request:
                samples = []
                for place, index in part:
                    seeding.seed_all("sample", *self.purpose, place)
                    samples.append(self.split.sample(index))
                batches.append(self.split.collate(samples))
        except Exception as error:
            return LoadError(
                error, f"Rank {self.rank}, loading sample {self.split.indices[index]},"
            )
        return batches
