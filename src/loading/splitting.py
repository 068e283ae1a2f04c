"""Cuts validation and test parts from a dataset: by class, and the same way on every run."""

import zlib

import numpy as np

from ..utils import seeding
from ..utils.errors import Refused
from . import context


def cut(labels: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """Positions in `labels`: those that stay, and a `fraction` of each class that is held out."""
    held = np.zeros(len(labels), dtype=bool)
    for members in _shuffled_classes(labels) if fraction else ():
        # At least one of each class is held out, but never its only one.
        held[members[: min(max(round(fraction * len(members)), 1), len(members) - 1)]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def cut_groups(groups: np.ndarray, fraction: float) -> tuple[np.ndarray, np.ndarray]:
    """As `cut`, but equal numbers in `groups` stay on one side. One group always stays."""
    known: dict[int, int] = {}  # they are numbered as they first appear
    numbers = np.array([known.setdefault(group, len(known)) for group in groups.tolist()], int)
    sizes = np.bincount(numbers)
    held = np.zeros(len(sizes), dtype=bool)
    if fraction and len(sizes) > 1:
        order = seeding.generator("split").permutation(len(sizes))
        room = min(round(fraction * len(groups)), len(groups) - 1)
        for group in order:
            if sizes[group] <= room:
                held[group], room = True, room - sizes[group]
        if not held.any():
            held[order[sizes[order].argmin()]] = True
    return np.flatnonzero(~held[numbers]), np.flatnonzero(held[numbers])


def fold_out(labels: np.ndarray, folds: int, fold: int) -> tuple[np.ndarray, np.ndarray]:
    if not 2 <= folds <= len(labels):
        raise Refused(f"data.folds must be from 2 to the number of samples, {len(labels)}.")
    if fold >= folds:
        raise Refused(f"With data.folds={folds}, data.fold must be from 0 to {folds - 1}.")
    held = np.zeros(len(labels), dtype=bool)
    held[np.concatenate(_shuffled_classes(labels))[fold::folds]] = True
    return np.flatnonzero(~held), np.flatnonzero(held)


def train_and_val(
    labels: np.ndarray, fraction: float, folds: int | None, fold: int
) -> tuple[np.ndarray, np.ndarray]:
    if folds is None and fold:
        raise Refused(f"data.fold={fold} needs the number of folds too. Set data.folds.")
    if folds and folds > len(labels) and context.current().stored:  # a few samples to evaluate
        folds = None
    return cut(labels, fraction) if folds is None else fold_out(labels, folds, fold)


def _shuffled_classes(labels: np.ndarray) -> list[np.ndarray]:
    order = seeding.generator("split").permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    return np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)


def class_weights(labels: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sampling weights for `positions` that make every class equally likely."""
    _, classes, counts = np.unique(labels[positions], return_inverse=True, return_counts=True)
    return (positions >= 0) / counts[classes]  # a negative position is a sample that is gone


def fingerprint(*arrays: np.ndarray) -> str:
    """Quick at any size: it reads a few thousand rows of each array."""
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(array[:: max(1, len(array) // 4096)].tobytes(), checksum)
    return f"{checksum:08x}"
