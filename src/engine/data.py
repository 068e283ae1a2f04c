"""The contract between the engine and the data, and the arithmetic of who takes which sample."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import torch

from ..utils import seeding
from ..utils.metric_names import is_further_training, is_test, is_validation
from ..utils.permutation import permuted
from ..utils.trees import tree_map

LARGE_SET = 10_000_000  # samples. Stored runs depend on this number

Batch = Any
"""Tensors, in any nest of tuples, lists, dicts and dataclasses; or an object with a `to` method."""


class NoSamples:
    """Stands in place of a batch whose samples were all left out. A class survives pickling."""


@dataclass(frozen=True)
class Incomplete:
    """A split gives this in place of a batch whose size is not the plan's.

    It may lack samples that are None or unreadable, or a sampler may have chosen its size.
    """

    batch: Batch
    kept: list[bool]  # for each sample that was asked for
    unreadable: dict[str, str]  # by the sample's name: its error
    is_tiny: bool = False  # some pieces of the global batch are empty, as all ranks know

    def unreadable_in(self, split: str) -> dict[str, str]:
        return {f"{name} of {split}": error for name, error in self.unreadable.items()}


def what_is_left(batch: Batch) -> Batch:
    """What a task gets of a batch that may be `Incomplete`."""
    return batch.batch if isinstance(batch, Incomplete) else batch


def copy_of(batch: Batch) -> Batch:
    """For a pass that is repeated, since a task may change its batch."""
    return tree_map(lambda _, part: part.clone() if isinstance(part, torch.Tensor) else part, batch)


def close(batches: Iterator[Any]) -> None:
    """Ends the loader's workers, if `batches` has any."""
    getattr(batches, "close", lambda: None)()


def size_of(batch: Batch, asked_for: int) -> int:
    return sum(batch.kept) if isinstance(batch, Incomplete) else asked_for


@dataclass(frozen=True)
class Plan:
    """Says which samples this rank takes. A `Split` only has to fetch them."""

    seed: int
    batch_size: int  # of all ranks together
    eval_batch_size: int  # never split, so scores cannot depend on the number of ranks
    accumulate: int = 1
    num_workers: int = 0
    eval_samples: int | None = None
    rank: int = 0
    world_size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    skip_unreadable: int = 0  # above 0, a sample that raises an error is left out and reported
    pieces: int | None = None  # of a global batch; None: world_size times accumulate
    shuffles_large_sets: bool = False  # as an array, like small ones: for runs that began so

    def own_pieces(self) -> range:
        """The numbers of this rank's pieces of a global batch."""
        pieces, ranks = self.all_pieces(), self.world_size
        return range(pieces * self.rank // ranks, pieces * (self.rank + 1) // ranks)

    def all_pieces(self) -> int:
        """Into how many parts a batch is cut, on all ranks together."""
        return self.pieces or self.world_size * self.accumulate

    def shares(self, batch_size: int | None = None) -> list[slice]:
        """Where this rank's pieces lie in a global batch."""
        size, pieces = batch_size or self.batch_size, self.all_pieces()
        return [slice(size * i // pieces, size * (i + 1) // pieces) for i in self.own_pieces()]

    def sizes(self) -> list[int]:
        """The samples in each of this rank's pieces."""
        return [share.stop - share.start for share in self.shares()]

    def train_indices(
        self, size: int, start: int, weights: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """The global batch of every step from `start` on, whatever the number of ranks."""
        steps = size // self.batch_size
        first_epoch, skip = divmod(start, steps)
        for epoch in count(first_epoch):
            if self.computes_order(size, weights):
                yield from self._computed_order(size, epoch, range(skip, steps))
                skip = 0
                continue
            random = seeding.generator("order", self.seed, epoch)
            if weights is None:
                order = random.permutation(size)
            else:
                order = random.choice(size, size, p=weights / weights.sum())
            yield from order[: steps * self.batch_size].reshape(steps, -1)[skip:]
            skip = 0

    def computes_order(self, size: int, weights: np.ndarray | None = None) -> bool:
        """Whether `train_indices` holds no array of the order. It does so for large sets."""
        return size > LARGE_SET and weights is None and not self.shuffles_large_sets

    def _computed_order(self, size: int, epoch: int, steps: range) -> Iterator[np.ndarray]:
        at_once = max(4096 // self.batch_size, 1)
        for first in steps[::at_once]:
            end = min(first + at_once, steps.stop)
            places = np.arange(first * self.batch_size, end * self.batch_size)
            yield from permuted(places, size, "order", self.seed, epoch).reshape(end - first, -1)

    def eval_indices(self, size: int) -> list[range]:
        """This rank's evaluation batches. The ranks take them in turn, and some may get none."""
        size, batch = min(size, self.eval_samples or size), self.eval_batch_size
        starts = range(self.rank * batch, size, self.world_size * batch)
        return [range(start, min(start + batch, size)) for start in starts]


class Split(ABC):
    """Training, validation or test samples, delivered on `plan.device`."""

    size: int | None = None  # None for a stream
    paths: list[str] | None = None  # each sample's file, for predictions.csv
    keeps_order = True  # or a batch's rows may not be its samples in order, and get no index
    parts: Mapping[str, "Split"] = {}  # of a mixture: they are scored, and `mixed` joins the scores

    @abstractmethod
    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        """For every step from `start` on, without end: a batch for each of `plan.shares()`."""

    @abstractmethod
    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        """For each of `plan.eval_indices()`: the number of samples, and their batch."""

    def steps_per_epoch(self, plan: Plan) -> int | None:
        """None if there are no epochs. An epoch drops its last, incomplete batch."""
        return None if self.size is None else self.size // plan.batch_size

    def mixed(self, metrics: Mapping[str, float]) -> dict[str, float]:
        """Its own scores, such as `loss`, from those of its `parts`, such as `val_web/loss`."""
        return {}


@dataclass(frozen=True)
class Data:
    """What a data source returns.

    It needs a split named `train`. Those named `val` or `val_*` are scored at each validation, and
    those named `test` or `test_*` once at the end. Each step also gets a batch of any `train_*`.
    """

    splits: Mapping[str, Split]
    info: Mapping[str, Any] = field(default_factory=dict)  # plain values, such as num_classes
    fingerprint: str = ""  # tells this data from other data, when a run is resumed


def is_sharded(split: Split) -> bool:
    """Such a stream divides itself among the ranks, so no rank can read all of it."""
    return getattr(split, "sharded", False)


def further_training_splits(data: Data) -> dict[str, Split]:
    """By the name that follows `train_`."""
    found = data.splits.items()
    return {name.removeprefix("train_"): each for name, each in found if is_further_training(name)}


def validation_splits(data: Data) -> dict[str, Split]:
    return {name: split for name, split in data.splits.items() if is_validation(name)}


def test_splits(data: Data) -> dict[str, Split]:
    return {name: split for name, split in data.splits.items() if is_test(name) and split.size != 0}
