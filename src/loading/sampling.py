"""`data.sampler` and `data.batch_sampler`: the user's code chooses each step's samples.

It is written as for one process. Every rank runs it with the same seeds, and takes its own part of
each batch. A resumed run draws all earlier batches again, without reading their samples.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count, islice, tee
from numbers import Number
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, Dataset, DistributedSampler, Subset

from ..engine.data import Batch, Incomplete, NoSamples, Plan, Split
from ..utils import distributed, seeding
from ..utils.errors import Refused
from .generators import OwnGenerators

COMPARED_STEPS = 8  # at the start, to see that every rank and every resume draws the same
SYNONYMS = {"targets": "labels", "labels": "targets"}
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
        """Only what is right after the cut. A method or a dict may still count all samples."""
        if name in ("dataset", "indices") or name.startswith("__"):
            raise AttributeError(name)
        whole: Any = self.dataset
        if isinstance(whole, Subset) and not hasattr(whole, name):
            whole = TrainingSet(whole.dataset, whole.indices)
        value = getattr(whole, name if hasattr(whole, name) else SYNONYMS.get(name, name))
        own = np.asarray(self.indices)
        is_cut = not np.array_equal(own, np.arange(len(whole)))
        if is_cut and name != "classes" and not isinstance(value, str | Number | None):
            value = _rows(name, value, own, len(whole))
        setattr(self, name, value)
        return value


def _rows(name: str, value: Any, wanted: np.ndarray, size: int) -> Any:
    if isinstance(value, list | tuple | range) and len(value) == size:
        return [value[index] for index in wanted]
    if getattr(value, "shape", ())[:1] == (size,):
        is_pandas = hasattr(value, "iloc")
        return value.iloc[wanted].reset_index(drop=True) if is_pandas else value[wanted]
    raise AttributeError(
        f"The dataset's `{name}` may count samples as before the validation set was cut. Give the "
        "dataset a list with an item for each sample, or use `dataset.dataset` and `.indices`."
    )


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
        if self.source.weights is not None or getattr(self.source, "order_is_computed", False):
            raise Refused("A sampler would undo data.balanced, or a mixture's weights. Choose one.")
        self.size = self.source.size
        twice = [self._first_batches(), self._first_batches()]
        if not distributed.all_equal(twice) or twice[0] != twice[1]:
            raise Refused(
                "The sampler draws other samples each time, or on each rank. Make its generators "
                "in __init__, or use torch's global one, and sort whatever it takes from a set."
            )

    def _first_batches(self) -> list[list[int]]:
        return [draw.indices.tolist() for draw in islice(self._draws(), COMPARED_STEPS)]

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
                # For each batch, since the dataset, a step and a validation draw in between.
                seeding.seed_all("sampler", self.plan.seed, epoch, number)
                generators.seed("sampler", self.plan.seed, epoch, number)
                if batches is None:
                    _set_epoch(sampler, epoch)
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
        _set_epoch(sampler := self._new_sampler(), 0)
        try:
            return len(sampler)
        except TypeError:
            draws = islice(self._draws(), self.source.size + ENDLESS)
            return next((draw.step for draw in draws if draw.epoch), None)

    def train_batches(self, plan: Plan, start: int) -> Iterator[list[Batch]]:
        to_read, to_measure = tee(islice(self._draws(), start, None))
        loaded = self.source.drawn_batches(plan, to_read)
        try:
            for batches, draw in zip(loaded, to_measure, strict=True):
                shares = zip(batches, plan.shares(len(draw.indices)), strict=True)
                is_tiny = len(draw.indices) < plan.all_pieces()
                yield [sized(batch, share.stop - share.start, is_tiny) for batch, share in shares]
        finally:
            loaded.close()

    def eval_batches(self, plan: Plan) -> Iterator[tuple[int, Batch]]:
        return self.source.eval_batches(plan)


def _set_epoch(sampler: Any, epoch: int) -> None:
    for each in (sampler, getattr(sampler, "sampler", None)):
        if each is not None and hasattr(each, "set_epoch"):
            each.set_epoch(epoch)


def sized(batch: Batch, size: int, is_tiny: bool = False) -> Incomplete:
    if not isinstance(batch, Incomplete):
        batch = Incomplete(batch if size else NoSamples, [True] * size, {})
    return replace(batch, is_tiny=True) if is_tiny else batch
