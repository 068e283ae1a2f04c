"""`data=image_folder`: class folders, or a folder and a table of labels."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ...engine.data import Data, Split
from ...utils.errors import Refused, did_you_mean
from ...utils.rules import Count, Fraction, Index
from ..loaders import splitting
from ..loaders.indexed import IndexedSplit
from .decoding import ImageFiles, check_readable
from .label_table import from_table
from .listing import Entry, from_folders

NO_LABEL = -1
Channels = Annotated[Literal[1, 3], Field(description="1 or 3")]


def image_folder(
    root: str,
    labels: str | None = None,
    size: Count = 64,
    channels: Channels = 3,
    augment: bool = True,
    val_fraction: Fraction = 0.1,
    test_fraction: Fraction = 0.1,
    folds: Count | None = None,
    fold: Index = 0,
    balanced: bool = False,
    trained_on: Mapping[str, Any] | None = None,
) -> Data:
    """To evaluate a checkpoint, the classes and the image size are the ones it was `trained_on`."""
    folder, trained_on = Path(root), trained_on or {}
    entries = from_table(folder, Path(labels)) if labels else from_folders(folder)
    if not trained_on:
        _check_labelled(folder, entries)
    classes = trained_on.get("classes") or _class_names(entries)
    shape = trained_on.get("input_shape") or [channels, size, size]
    targets = _targets(entries, classes)
    paths = [entry.path for entry in entries]
    fingerprint = check_readable(folder, paths) + splitting.fingerprint(targets[None])
    plain = for_training = ImageFiles(folder, paths, targets, shape, augment=False)
    if augment and not trained_on:
        for_training = ImageFiles(folder, paths, targets, shape, augment=True)

    parts = _parts(entries, targets, val_fraction, test_fraction, folds, fold)
    splits: dict[str, Split] = {}
    for name, indices in parts.items():
        training = name == "train"
        weights = splitting.class_weights(targets[indices]) if training and balanced else None
        splits[name] = IndexedSplit(for_training if training else plain, indices, weights=weights)
        splits[name].paths = [paths[index] for index in indices]
    info = {"input_shape": list(shape), "classes": list(classes), "num_classes": len(classes)}
    return Data(splits, info, fingerprint)


def _parts(
    entries: Sequence[Entry],
    targets: np.ndarray,
    val_fraction: float,
    test_fraction: float,
    folds: int | None,
    fold: int,
) -> dict[str, np.ndarray]:
    """Each split's positions. A split that the folder lacks is cut from its training images."""
    everything = np.arange(len(entries))
    if (targets == NO_LABEL).all() and not any(entry.split for entry in entries):
        return {"test": everything, "all": everything}
    where = np.array([entry.split or "train" for entry in entries])
    train, val, test = (everything[where == name] for name in ("train", "val", "test"))
    if folds or fold:
        train, val = np.sort(np.concatenate([train, val])), val[:0]
    # Cut in the order of the paths, so that sorting a table changes no split.
    train = np.array(sorted(train, key=lambda index: entries[index].path), dtype=int)
    if len(train) and not len(test):
        train, test = (train[part] for part in splitting.cut(targets[train], test_fraction))
    if len(train) and not len(val):
        kept, held = splitting.train_and_val(targets[train], val_fraction, folds, fold)
        train, val = train[kept], train[held]
    parts = {"train": train, "val": np.sort(val), "test": np.sort(test)}
    if not any(entry.split for entry in entries):
        parts["all"] = everything
    return {name: indices for name, indices in parts.items() if len(indices)}


def _check_labelled(root: Path, entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.label is None and entry.split != "test":
            raise Refused(
                f"{root / entry.path} has no label. Put each class in a folder of its own, "
                "or give every image a label in a table: data.labels=FILE.csv"
            )
    if len(_class_names(entries)) < 2:
        raise Refused(
            f"{root} holds only the class {entries[0].label!r}. Is data.root one folder too high?"
        )


def _same(name: str) -> str:
    """`Cat` and `cat` are one class, and so are `3` and a spreadsheet's `3.0`."""
    name = " ".join(unicodedata.normalize("NFC", name).casefold().split())
    return name.removesuffix(".0") if name.removesuffix(".0").isdecimal() else name


def _class_names(entries: Sequence[Entry]) -> list[str]:
    labelled = [entry for entry in entries if entry.label is not None]
    # Two folders side by side are two classes, even if they are named `A` and `a`.
    folders = {(e.split, str(e.label)) for e in labelled if e.label in e.path.split("/")[:-1]}
    if len({(split, _same(label)) for split, label in folders}) < len(folders):
        return sorted({str(entry.label) for entry in labelled})
    spellings: dict[str, Counter] = defaultdict(Counter)
    for entry in labelled:
        spellings[_same(str(entry.label))][entry.label] += 1
    return [spellings[key].most_common(1)[0][0] for key in sorted(spellings)]


def _targets(entries: Sequence[Entry], classes: Sequence[str]) -> np.ndarray:
    exact = {name: number for number, name in enumerate(classes)}
    loose = {_same(name): number for name, number in exact.items()}
    numbers: dict[str | None, int] = {None: NO_LABEL}
    for label in {entry.label for entry in entries if entry.label is not None}:
        if _same(label) not in loose:
            raise Refused(
                f"The model does not know the class {label!r}.{did_you_mean(label, classes)} "
                "To predict without labels, put the images directly in data.root."
            )
        numbers[label] = exact.get(label, loose[_same(label)])
    return np.array([numbers[entry.label] for entry in entries])
