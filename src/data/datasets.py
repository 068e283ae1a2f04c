"""`data=dataset`: anyone's torch Datasets as the engine's `Data`."""

from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, TensorDataset

from ..engine.data import Data, Split
from ..loading import context, epochs, splitting, tensors
from ..loading.identity.probed import Positions
from ..loading.identity.source import from_source
from ..loading.indexed import IndexedSplit
from ..loading.streams import StreamSplit
from ..loading.workers import peek
from ..utils.errors import Refused
from ..utils.metric_names import is_further_training, is_held_out, is_validation
from ..utils.rules import Count, Fraction, Index

LEAST_CLASS_SIZE = 10  # on average, for a cut by class
WHOLE_NUMBERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
COUNTED_GRAPHS = 10_000  # a larger set is not read, just to count its classes
FIRST_SAMPLES = 100  # are searched for one that is not None


def from_datasets(
    train: Any,
    val: Any = None,
    test: Any = None,
    transform: Callable | None = None,
    eval_transform: Callable | None = None,
    collate: Callable | None = None,
    val_fraction: Fraction = 0.1,
    test_fraction: Fraction = 0.1,
    folds: Count | None = None,
    fold: Index = 0,
    balanced: bool = False,
    sharded: bool | None = None,
    trained_on: dict | None = None,
    transforms: dict[str, Callable] | None = None,
    **held_out_sets: Any,
) -> Data:
    """Missing splits are cut from `train`: by class, if it has `targets` or `labels`.

    Further datasets, named `val_*` or `test_*`, are scored beside them, and change no cut.
    One named `train_NAME` is trained on too, whole, and with the transform `transforms[NAME]`.
    """
    for name in held_out_sets:
        if not (is_held_out(name) or is_further_training(name)):
            raise Refused(f"data.{name} is unknown. Name it val_NAME, test_NAME or train_NAME.")
    own_transforms = {f"train_{name}": each for name, each in (transforms or {}).items()}
    if unused := own_transforms.keys() - held_out_sets.keys():
        raise Refused(f"data.transforms is for further sets, but there is no data.{min(unused)}.")
    further_training = {
        id(each): name for name, each in held_out_sets.items() if not is_held_out(name)
    }

    def select(dataset: Any, indices: np.ndarray | None, training: bool) -> Split:
        change = transform if training and trained_on is None else eval_transform
        if name := further_training.get(id(dataset)):
            change, training = own_transforms.get(name), True
        if isinstance(dataset, IterableDataset):
            if sharded is None:
                raise Refused(
                    "Say how the stream is read: data.sharded=true if it divides its samples among "
                    "ranks and workers itself, false if every reader gets all of them."
                )
            return StreamSplit(dataset, sharded, change, collate)
        weights = None
        if training and balanced and dataset is train and indices is not None:
            weights = splitting.class_weights(labels, indices)
        has_gaps = isinstance(indices, np.ndarray) and (indices < 0).any()
        if _fits_on_device(dataset) and not (change or collate or has_gaps):
            rows = slice(None) if indices is None else torch.from_numpy(np.asarray(indices))
            return tensors.TensorSplit(*(t[rows] for t in dataset.tensors), weights=weights)
        read = dataset if training else epochs.unaffected(dataset)
        return IndexedSplit(read, indices, change, collate, weights)

    sources: dict[int, Positions] = {}

    def split(dataset: Any, indices: np.ndarray | None = None, training: bool = False) -> Split:
        made = select(dataset, indices, training)
        if isinstance(dataset, IterableDataset):
            return made
        source = sources.setdefault(id(dataset), Positions(dataset, partial(select, dataset)))
        return from_source(made, source, indices)

    further = {name: split(each) for name, each in held_out_sets.items() if each is not None}
    if isinstance(train, IterableDataset):
        if folds or balanced:
            raise Refused("A stream has no folds and cannot be balanced. Use a map-style Dataset.")
        if val is None and val_fraction and not any(map(is_validation, further)):
            raise Refused(
                "A validation set cannot be cut from a stream. Give it a data.val of its own, or "
                "set data.val_fraction=0 to train without one."
            )
        splits = {"train": split(train, training=True)}
        splits |= {
            name: split(each) for name, each in (("val", val), ("test", test)) if each is not None
        }
        if trained_on is not None:
            splits["all"] = splits["train"]
        return Data(splits | further, _facts(train, None))

    found = _labels(train)
    if balanced and found is None:
        raise Refused("data.balanced needs the classes: give the dataset a `targets` attribute.")
    if folds and val is not None:
        raise Refused("data.folds cuts its own validation sets. Set data.val=null.")
    # Whoever brings a validation set has made the splits, and keeps all of the training set.
    if val is not None:
        val_fraction = 0
    if val is not None or test is not None:
        test_fraction = 0
    labels: Any = found
    held: Any = ()
    if folds or fold or val_fraction or test_fraction or balanced:
        labels = np.zeros(len(train), dtype=int) if found is None else found
        # Integers that seldom repeat are a regression's targets, or too few to cut class by class.
        by_class = len(labels) >= LEAST_CLASS_SIZE * len(np.unique(labels))
        strata = labels if by_class else np.zeros_like(labels)
        rest, held = splitting.cut(strata, test_fraction)
        kept, cut = splitting.train_and_val(strata[rest], val_fraction, folds, fold)
        splits = {"train": split(train, rest[kept], training=True)}
    else:  # with nothing to cut, billions of samples need no array
        splits = {"train": split(train, training=True)}
    if val is not None:
        splits["val"] = split(val)
    elif val_fraction or folds:
        splits["val"] = split(train, rest[cut])
    if test is not None:
        splits["test"] = split(test)
    elif len(held):
        splits["test"] = split(train, held)
    splits |= further
    if trained_on is not None:
        splits["all"] = split(train)
    info = _facts(train, found)
    if isinstance(splits["train"], IndexedSplit):
        shape = peek(partial(_input_shape, splits["train"]), context.current().plan)
    else:
        shape = list(train.tensors[0].shape[1:])
    return Data(splits, info if shape is None else {"input_shape": shape} | info)


def _input_shape(split: IndexedSplit) -> list[int] | None:
    """Of the first sample that there is."""
    for index in range(min(split.size, FIRST_SAMPLES)):
        with suppress(Exception):  # training will say what is wrong with it
            sample = split.sample(index)
            if sample is not None:
                has_shape = isinstance(sample, tuple | list) and hasattr(sample[0], "shape")
                return list(sample[0].shape) if has_shape else None
    return None


def _fits_on_device(dataset: Any) -> bool:
    plain = type(dataset).__getitem__ is TensorDataset.__getitem__ and not epochs.listeners(dataset)
    return plain and sum(tensor.nbytes for tensor in dataset.tensors) <= tensors.SIZE_LIMIT


def _labels(dataset: Any) -> np.ndarray | None:
    own = dataset.tensors[1:2] if isinstance(dataset, TensorDataset) else ()
    names = ["targets", "labels", *["y"] * _is_of_graphs(dataset)]
    for given in (*(_attribute(dataset, name) for name in names), *own):
        if isinstance(given, torch.Tensor):  # NumPy takes no sparse one, and none with a gradient
            given = given.cpu() if given.ndim == 1 and given.dtype in WHOLE_NUMBERS else None
        if isinstance(given, torch.Tensor | np.ndarray) or (
            isinstance(given, list) and all(isinstance(label, int) for label in given)
        ):
            labels = np.asarray(given)
            if labels.shape == (len(dataset),) and labels.dtype.kind in "iu":
                return labels
    return None


def _facts(dataset: Any, labels: np.ndarray | None) -> dict[str, Any]:
    """A dataset may add facts of its own, in a dict named `info`."""
    facts: dict[str, Any] = {}
    if labels is not None and len(labels):
        facts["num_classes"] = int(labels.max()) + 1
    # PyTorch Geometric works this out from every graph, also from those that are on the disk.
    is_costly = _is_of_graphs(dataset) and labels is None and len(dataset) > COUNTED_GRAPHS
    stated = None if is_costly else _attribute(dataset, "num_classes")
    if isinstance(stated, Integral) and stated >= facts.get("num_classes", 1):
        facts["num_classes"] = int(stated)
    classes = _attribute(dataset, "classes")
    if isinstance(classes, Collection) and len(classes):
        facts |= {"classes": [str(name) for name in classes], "num_classes": len(classes)}
    own = _attribute(dataset, "info")
    return facts | (own if isinstance(own, dict) else {})


def _is_of_graphs(dataset: Any) -> bool:
    return any(kind.__module__.startswith("torch_geometric.") for kind in type(dataset).__mro__)


def _attribute(dataset: Any, name: str) -> Any:
    """It may be a property that fails, and that a plain loop would never have asked for."""
    with suppress(Exception):
        return getattr(dataset, name)
