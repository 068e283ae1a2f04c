"""CIFAR-10 (Alex Krizhevsky, 2009), fetched and checked by torchvision."""

from pathlib import Path

import numpy as np

from ..engine.data import Data
from ..loading import splitting
from ..loading.images import ShiftAndFlip, on_device
from ..utils import files
from ..utils.errors import RunFailed
from ..utils.project import cache_folder
from ..utils.rules import Count, Fraction, Index


def cifar10(
    root: str | None = None,
    augment: bool = True,
    val_fraction: Fraction = 0.05,
    folds: Count | None = None,
    fold: Index = 0,
    balanced: bool = False,
) -> Data:
    from torchvision.datasets import CIFAR10

    folder = Path(root) if root else cache_folder("cifar10")
    try:
        sets = [CIFAR10(folder, train) for train in (True, False)]
    except RuntimeError:  # absent, or another rank is still unpacking it
        try:
            with files.one_at_a_time(folder):
                sets = [CIFAR10(folder, train, download=True) for train in (True, False)]
        except (OSError, RuntimeError) as error:
            raise RunFailed(
                f"CIFAR-10 could not be downloaded to {folder}: {error}\n"
                f"Put {CIFAR10.filename} in data.root."
            ) from error
    pool, test = (
        (np.ascontiguousarray(s.data.transpose(0, 3, 1, 2)), np.array(s.targets)) for s in sets
    )
    parts = splitting.train_and_val(pool[1], val_fraction, folds, fold)
    return on_device(
        pool, parts, test, sets[0].classes, ShiftAndFlip(4) if augment else None, balanced
    )
