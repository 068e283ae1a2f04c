"""Calls `set_epoch` on a map-style dataset, in whichever process reads it."""

import copy
from contextlib import suppress
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset, Subset

from ...utils import seeding, walking
from .generators import OwnGenerators, parts_without_samples


def listeners(dataset: Any) -> list[Any]:
    """The dataset, if it has a `set_epoch`. Or those inside, since torch's wrappers have none."""
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    if isinstance(dataset, Subset):
        return listeners(dataset.dataset)
    inner: Any = dataset.datasets if isinstance(dataset, ConcatDataset | StackDataset) else ()
    inner = inner.values() if isinstance(inner, dict) else inner
    return list({id(each): each for part in inner for each in listeners(part)}.values())


class Epochs:
    def __init__(self, dataset: Any, generators: OwnGenerators) -> None:
        self.listeners, self.generators = listeners(dataset), generators
        self.announced = 0  # how many, in this process

    def go_to(self, epoch: int, seed: int) -> bool:
        """Returns whether that is news to the dataset.

        Each `set_epoch` may build on the last, so a new worker or a resumed run makes every call.
        """
        missed = range(self.announced, epoch + 1) if self.listeners else ()
        for each in missed:
            self.generators.search()
            seeding.seed_all("epoch", seed, each)
            self.generators.seed("epoch", seed, each)
            for dataset in self.listeners:
                dataset.set_epoch(each)
            self.announced = each + 1
        return bool(missed)


def unaffected(dataset: Any) -> Any:
    """For held-out samples: a copy that `set_epoch` does not reach. It shares the data."""
    if listeners(dataset):
        found = walking.walk({"": dataset}, parts_without_samples)
        shared = {id(value): value for _, value, parts in found if parts is None}
        with suppress(Exception):  # its own `__getstate__` may object
            return copy.deepcopy(dataset, shared)
    return dataset
