"""Calls `set_epoch` on a map-style dataset, in whichever process reads it."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset

from ..utils import seeding
from ..utils.errors import Refused
from ..utils.objects import walking
from . import probes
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
    def __init__(self, dataset: Any, generators: OwnGenerators, size: int) -> None:
        """`size` is that of the split. If a listener has more samples, some are held out."""
        self.listeners, self.generators = listeners(dataset), generators
        self.is_cut = size < sum(len(each) for each in self.listeners)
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
                self._announce(dataset, each)
            self.announced = each + 1
        return bool(missed)

    def _announce(self, dataset: Any, epoch: int) -> None:
        """The order and the cut go by position, so each position must keep its sample."""
        size, before = len(dataset), _with_an_entry_each(dataset) if self.is_cut else {}
        dataset.set_epoch(epoch)
        if len(dataset) != size:
            raise Refused(
                f"set_epoch has changed the dataset's length from {size} to {len(dataset)}. Keep "
                "the length, and give None for the samples that are to be left out."
            )
        after = _with_an_entry_each(dataset) if self.is_cut else {}
        if changed := [path for path in after if after[path][0] != before.get(path, [None])[0]]:
            raise Refused(
                f"set_epoch has changed {changed[0]}, which has an entry for each sample. So held-"
                "out samples might move into training. The run shuffles by itself: take that out "
                "of set_epoch, or give data.val a dataset of its own."
            )


def _with_an_entry_each(dataset: Any) -> dict[str, tuple[Any, Any]]:
    """Such as its rows or their order. By path: a mark of it, and itself, so that its id stays."""
    size, found = len(dataset), {}
    for path, value, _ in walking.walk({"dataset": dataset}, parts_without_samples):
        with suppress(Exception):  # most things have no length
            if len(value) >= size and not isinstance(value, dict | str | bytes):
                mark: Any = id(value)
                if isinstance(value, list | tuple | np.ndarray | Tensor):
                    mark = probes.content([value[n] for n in range(0, size, size // 64 + 1)])
                found[path] = mark, value
    return found


def unaffected(dataset: Any) -> Any:
    """For held-out samples: a copy that `set_epoch` does not reach. It shares the data."""
    if listeners(dataset):
        found = walking.walk({"": dataset}, parts_without_samples)
        shared = {id(value): value for _, value, parts in found if parts is None}
        with suppress(Exception):  # its own `__getstate__` may object
            return copy.deepcopy(dataset, shared)
    return dataset
