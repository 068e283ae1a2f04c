"""`data.sampler` and `data.batch_sampler`: the user's code chooses each step's samples.

It is written as for one process. Every rank runs it with the same seeds, and takes its own part of
each batch. A resumed run draws all earlier batches again, without reading their samples.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, islice, tee
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, Subset

from ..engine.data import Batch, Incomplete, NoSamples, Plan, Split
from ..utils import distributed, seeding
from ..utils.errors import Refused
from .generators import OwnGenerators

COMPARED_STEPS = 8  # at the start, to see that all ranks draw the same
ENDLESS = 100_000  # batches beyond one for each sample: a sampler that gives more has no epochs


class Draw(NamedTuple):
    """One step's global batch."""

    step: int
    epoch: int
    place: int  # of its first sample, among all that the run has drawn. It seeds the augmentation
    indices: np.ndarray


class TrainingSet(Subset):
    """What a sampler gets: the samples that are left after the cut, with their labels."""

    def __init__(self, dataset: Any, indices: Sequence[int] | np.ndarray) -> None:
        super().__init__(dataset, indices)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        """`targets`, `labels`, and whatever else the dataset has one of for each sample."""
        if name in ("dataset", "indices") or name.startswith("__"):
            raise AttributeError(name)
        whole: Any = self.dataset
        value = getattr(whole, name)
        if isinstance(value, list | tuple | np.ndarray | Tensor) and len(value) == len(whole):
            own = np.asarray(self.indices)
            value = [value[n] for n in own] if isinstance(value, list | tuple) else value[own]
        setattr(self, name, value)
        return value


@dataclass(eq=False)
class Sampled(Split):
    """A training split, in a sampler's order."""

    source: Any  # a split with `drawn_batches` and `as_dataset`
    make: Callable[[Dataset], Any]
    gives_batches: bool
    plan: Plan

    def __post_init__(self) -> None:
        if not hasattr(self.source, "drawn_batches"):
            raise Refused("A sampler needs samples that have indices. Use a map-style Dataset.")
        if self.source.weights is not None:
            raise Refused("data.balanced and a sampler both choose the samples. Turn one off.")
        self.size = self.source.size
        first = [draw.indices.tolist() for draw in islice(self._draws(), COMPARED_STEPS)]
        if not distributed.all_equal(first):
            raise Refused(
                "The sampler draws other samples on each rank. Write it as for one process, and "
                "sort whatever it takes from a set."
            )

    def _new_sampler(self) -> Any:
        seeding.seed_all("sampler", self.plan.seed)
        sampler = self.make(self.source.as_dataset())
        if isinstance(getattr(sampler, "sampler", sampler), DistributedSampler):
            raise Refused("The engine shares each batch out itself. Take DistributedSampler out.")
        return sampler if self.gives_batches else BatchSampler(sampler, self.plan.batch_size, True)

    def _draws(self) -> Iterator[Draw]:
        sampler, steps, place = self._new_sampler(), count(), 0
        generators = OwnGenerators(sampler)
        generators.note_first_states()
        for epoch in count():
            batches = None
            for number in count():
                # For each batch, since a step and a validation draw in between.
                seeding.seed_all("sampler", self.plan.seed, epoch, number)
                if batches is None:
                    generators.seed("sampler", self.plan.seed, epoch)
                    for each in (sampler, getattr(sampler, "sampler", None)):
                        getattr(each, "set_epoch", int)(epoch)
                    batches = iter(sampler)
                if (batch := next(batches, None)) is None:
                    break
                indices = self._checked(batch)
                yield Draw(next(steps), epoch, place, indices)
                place += len(indices)
            if number == 0:
                raise Refused(f"The sampler gives no whole batch in epoch {epoch}.")

    def _checked(self, batch: Any) -> np.ndarray:
        indices = np.array(batch.tolist() if hasattr(batch, "tolist") else batch)
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise Refused(
                "data.sampler must yield indices, and data.batch_sampler lists of them that are "
                f"not empty. This batch is {str(batch)[:80]}."
            )
        if indices.min() < 0 or indices.max() >= self.source.size:
            raise Refused(
                f"The sampler gives indices from {indices.min()} to {indices.max()}, but the "
                f"training set has {self.size} samples, after the cut. Count them in the dataset "
                "that the sampler is given."
            )
        return indices.astype(np.int64)

    def steps_per_epoch(self, plan: Plan) -> int | None:
        return self._first_epoch

    @cached_property
    def _first_epoch(self) -> int | None:
        """Later epochs may be longer or shorter."""
        try:
            return len(self._new_sampler())
        except TypeError:
            draws = islice(self._draws(), self.source.size + ENDLESS)
            return next((draw.step for draw in draws if draw.epoch), None)

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        to_read, to_measure = tee(islice(self._draws(), start, None))
        loaded = self.source.drawn_batches(plan, to_read)
        try:
            for batches, draw in zip(loaded, to_measure, strict=True):
                shares = zip(batches, plan.shares(len(draw.indices)), strict=True)
                yield [sized(batch, share.stop - share.start) for batch, share in shares]
        finally:
            loaded.close()

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        return self.source.eval_batches(plan)


def sized(batch: Batch, size: int) -> Incomplete:
    if isinstance(batch, Incomplete):
        return batch
    return Incomplete(batch if size else NoSamples, [True] * size, {})
