"""`data=image_folder`: class folders, or a folder and a table of labels."""

import hashlib
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from ...engine.data import Data, Split
from ...loading import context, splitting
from ...loading.identity.listed import Files
from ...loading.indexed import IndexedSplit
from ...utils.errors import Refused, did_you_mean, first_few
from ...utils.logging.console import warn
from ...utils.rules import Count, Fraction, Index
from . import contrast
from .decoding import ImageFiles
from .label_table import from_table
from .listing import Entry, from_folders
from .survey import survey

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
    case_sensitive: bool = False,
) -> Data:
    """To evaluate a checkpoint, the classes and the image size are the ones it was `trained_on`."""
    folder, trained_on = Path(root), trained_on or {}
    entries = from_table(folder, Path(labels)) if labels else from_folders(folder)
    run = context.current()
    classes = trained_on.get("classes") or _class_names(entries, case_sensitive)
    if not trained_on:
        _check_labelled(folder, entries, classes)
    shape = trained_on.get("input_shape") or [channels, size, size]
    targets = _targets(entries, classes, case_sensitive)
    paths = [entry.path for entry in entries]

    facts = survey(folder, paths, run.plan.skip_unreadable)
    known = (run.stored or {}).get("info", trained_on).get("pixel_ranges", {})
    known = contrast.FIRST_RELEASE if run.of_first_release else known
    ranges = contrast.ranges(facts, paths, known, strict=not run.of_first_release)
    plain = for_training = ImageFiles(folder, paths, targets, shape, False, ranges)
    if augment and not trained_on:
        for_training = ImageFiles(folder, paths, targets, shape, True, ranges)

    def select(positions: np.ndarray, training: bool) -> Split:
        weights = splitting.class_weights(targets, positions) if training and balanced else None
        split = IndexedSplit(for_training if training else plain, positions, weights=weights)
        split.paths = [paths[position] for position in positions]
        return split

    # Runs of the first release know their data by this alone.
    fingerprint = hashlib.sha256(ascii([paths, facts["size"].tolist()]).encode()).hexdigest()[:16]
    fingerprint += splitting.fingerprint(targets[None])
    names = [classes[target] if target != NO_LABEL else "" for target in targets]
    source = Files(paths, names, facts["digest"], plain.thumbnail, select)
    parts = _parts(entries, targets, val_fraction, test_fraction, folds, fold)
    if run.stored is None or run.stored.get("fingerprint") == fingerprint:
        _warn_of_copies(parts, facts["digest"], paths)
    splits = {name: source.cut(positions, name == "train") for name, positions in parts.items()}
    info = {"input_shape": list(shape), "classes": list(classes), "num_classes": len(classes)}
    info |= {"pixel_ranges": ranges} if ranges else {}
    return Data(splits, info, fingerprint)


def _warn_of_copies(parts: dict[str, np.ndarray], digests: np.ndarray, paths: list[str]) -> None:
    for name in sorted(parts.keys() & {"val", "test"}) if "train" in parts else ():
        copies = parts[name][np.isin(digests[parts[name]], digests[parts["train"]])]
        if len(copies):
            warn(
                f"{len(copies)} {name} images, such as {paths[copies[0]]}, are exact copies of "
                f"training images, so the {name} scores will be too good. Delete the copies."
            )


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


def _check_labelled(root: Path, entries: Sequence[Entry], classes: Sequence[str]) -> None:
    for entry in entries:
        if entry.label is None and entry.split != "test":
            raise Refused(
                f"{root / entry.path} has no label. Put each class in a folder of its own, "
                "or give every image a label in a table: data.labels=FILE.csv"
            )
    if len(classes) < 2:
        raise Refused(
            f"{root} holds only the class {entries[0].label!r}. Is data.root one folder too high?"
        )


def _same(name: str, case_sensitive: bool = False) -> str:
    """`Cat` and `cat` are one class, and so are `3` and a spreadsheet's `3.0`."""
    name = " ".join(unicodedata.normalize("NFC", name).split())
    name = name if case_sensitive else name.casefold()
    return name.removesuffix(".0") if name.removesuffix(".0").isdecimal() else name


def _class_names(entries: Sequence[Entry], case_sensitive: bool) -> list[str]:
    labelled = [entry for entry in entries if entry.label is not None]
    # Two folders side by side are two classes, even if they are named `A` and `a`.
    folders = {(e.split, str(e.label)) for e in labelled if e.label in e.path.split("/")[:-1]}
    if len({(split, _same(label)) for split, label in folders}) < len(folders):
        return sorted({str(entry.label) for entry in labelled})
    spellings: dict[str, Counter] = defaultdict(Counter)
    for entry in labelled:
        spellings[_same(str(entry.label), case_sensitive)][entry.label] += 1
    merged = [list(each) for each in spellings.values() if len({_same(s, True) for s in each}) > 1]
    if merged:
        warn(
            "These labels differ only in letter case, and count as one class. To keep them apart, "
            f"add +data.case_sensitive=true:{first_few([', '.join(each) for each in merged], 5)}"
        )
    return [spellings[key].most_common(1)[0][0] for key in sorted(spellings)]


def _targets(entries: Sequence[Entry], classes: Sequence[str], case_sensitive: bool) -> np.ndarray:
    exact = {name: number for number, name in enumerate(classes)}
    loose = {_same(name, case_sensitive): number for name, number in exact.items()}
    numbers: dict[str | None, int] = {None: NO_LABEL}
    for label in {entry.label for entry in entries if entry.label is not None}:
        if _same(label, case_sensitive) not in loose:
            raise Refused(
                f"The model does not know the class {label!r}.{did_you_mean(label, classes)} "
                "To predict without labels, put the images directly in data.root."
            )
        numbers[label] = exact.get(label, loose[_same(label, case_sensitive)])
    return np.array([numbers[entry.label] for entry in entries])
