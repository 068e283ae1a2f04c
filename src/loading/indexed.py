"""A map-style Dataset as a split. Every sample has its own seed, so workers change nothing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Dataset, default_collate

from ..engine.data import Batch, Plan, Split, size_of
from ..utils import seeding
from .epochs import Epochs
from .generators import OwnGenerators
from .quick_reading import QuickReader
from .samples import BatchMaker, transformed
from .sampling import Draw, TrainingSet
from .workers import LoadError, load, load_repeatedly

Part = tuple[int, Sequence[int]]  # a batch: its first sample's place in the run, and the indices
Request = tuple[int | None, list[Part]]  # the epoch, if it is for training, and its parts
HOW_TO_SKIP = "If a few samples cannot be read, data.skip_unreadable=N leaves up to N of them out."
HOW_TO_COLLATE = "If samples differ in size, data.collate must pad them, or keep them in lists."
LEAST_QUICK_BATCH = 8  # a smaller one gains nothing from quick_reading.py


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
        self.keeps_order = collate is None
        self.generators = OwnGenerators(dataset, transform, collate)
        self.generators.note_first_states()
        self.epochs = Epochs(dataset, self.generators, self.size)
        self.quick = QuickReader(dataset, transform, self.generators)

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        steps = self.size // plan.batch_size
        order = enumerate(self.order(plan, start), start)
        draws = (Draw(step, step // steps, step * plan.batch_size, each) for step, each in order)
        return self.drawn_batches(plan, draws)

    def drawn_batches(self, plan: Plan, draws: Iterator[Draw]) -> Iterator[list[Batch]]:
        def requests() -> Iterator[Request]:
            for draw in draws:
                shares = plan.shares(len(draw.indices))
                yield draw.epoch, [(draw.place + s.start, draw.indices[s].tolist()) for s in shares]

        reader = _Reader(self, ("sample", "train", plan.seed), plan)
        return load(reader, requests(), plan, plan.num_workers)

    def as_dataset(self) -> Dataset:
        return TrainingSet(self.dataset, self.indices)

    def order(self, plan: Plan, start: int) -> Iterator[np.ndarray]:
        return plan.train_indices(self.size, start, self.weights)

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        wanted = plan.eval_indices(self.size)
        reader, requests = (
            _Reader(self, ("sample", "evaluate"), plan),
            [(None, [(r.start, r)]) for r in wanted],
        )
        batches = load_repeatedly(self, reader, requests, plan)
        for (batch,), indices in zip(batches, wanted, strict=True):
            yield size_of(batch, len(indices)), batch

    def positions(self, indices: Sequence[int]) -> list[int]:
        """Where these samples are in the dataset."""
        if isinstance(self.indices, np.ndarray):
            return self.indices[indices].tolist()
        if isinstance(self.indices, range) and self.indices == range(self.size):
            return list(indices)
        return [int(self.indices[index]) for index in indices]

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
        self.index: int | None = None  # of the sample that is being read
        self.knows_generators = False

    def __getitem__(self, request: Request) -> list[Batch] | LoadError:
        split, (epoch, parts) = self.split, request
        try:
            if epoch is not None and split.epochs.go_to(epoch, self.plan.seed):
                self.knows_generators = False
        except Exception as error:
            return LoadError(error, f"Rank {self.plan.rank}, starting an epoch,")
        try:
            if not self.knows_generators:
                self.knows_generators = True
                split.generators.search()
                batches = [self._batch(*part) for part in parts]
                if not split.generators.search():  # or they were read with an unseeded one
                    return batches
            return [self._batch(*part) for part in parts]
        except Exception as error:
            if self.index is None:
                where = f"Rank {self.plan.rank}, joining samples into a batch,"
                return LoadError(error, where, advice=HOW_TO_COLLATE)
            where = f"Rank {self.plan.rank}, loading sample {self.split.indices[self.index]},"
            return LoadError(error, where, advice=HOW_TO_SKIP)

    def _batch(self, first: int, indices: Sequence[int]) -> Batch:
        split, quick, positions = self.split, self.split.quick, self.split.positions(indices)
        maker = BatchMaker(split.collate, self.plan.skip_unreadable > 0)
        can_be_quick = len(positions) >= LEAST_QUICK_BATCH and min(positions) >= 0
        if can_be_quick and quick.is_trusted:
            maker.samples = quick.read(positions, self.purpose, first) or []
            if maker.samples:
                return maker.batch()

        # The slow way. It defines what every sample is, and can name one that fails.
        for place, index in enumerate(indices, first):
            self.index = index
            seeding.seed_all(*self.purpose, place)
            split.generators.seed(*self.purpose, place)
            maker.add(split.sample, index, split.name)
        self.index = None
        is_comparable = can_be_quick and not maker.unreadable
        expected = quick.digests_to_compare(maker.samples) if is_comparable else []
        batch = maker.batch()
        if expected:
            quick.compare(expected, positions, self.purpose, first)
        return batch
