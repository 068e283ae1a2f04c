"""Scores of predicted classes that cannot be averaged batch by batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from instep import Table

MATRIX_LIMIT = 100  # classes; past it, the table lists the commonest mistakes
MISTAKES = 1000


def class_names(numbers: Tensor, classes: Sequence[str] | None) -> list[str | int]:
    """A class without a name keeps its number, and no label gives no text."""
    names = dict(enumerate(classes or ()))
    return [names.get(number, number) if number >= 0 else "" for number in numbers.tolist()]


def macro_f1(labels: Tensor, predictions: Tensor) -> float:
    """The mean F1 of the classes that occur, as labels or as predictions."""
    size = int(max(labels.max(), predictions.max())) + 1
    hits = labels[labels == predictions].bincount(minlength=size)
    occurrences = labels.bincount(minlength=size) + predictions.bincount(minlength=size)
    return float((2 * hits.double() / occurrences)[occurrences > 0].mean())


def confusion_table(labels: Tensor, predictions: Tensor, classes: Sequence[str] | None) -> Table:
    """A row for each true class, and a column for each predicted one."""
    size = max(len(classes or ()), int(max(labels.max(), predictions.max())) + 1)
    names = [str(name) for name in class_names(torch.arange(size), classes)]
    pairs = labels * size + predictions
    if size <= MATRIX_LIMIT:
        matrix = pairs.bincount(minlength=size * size).view(size, size).tolist()
        rows = [[name, *row] for name, row in zip(names, matrix, strict=True)]
        return Table(["true \\ predicted", *names], rows)
    pairs, counts = pairs[labels != predictions].unique(return_counts=True)
    worst = counts.argsort(descending=True, stable=True)[:MISTAKES]
    listed = zip(pairs[worst].tolist(), counts[worst].tolist(), strict=True)
    rows = [[names[pair // size], names[pair % size], count] for pair, count in listed]
    return Table(["true", "predicted", "count"], rows)
