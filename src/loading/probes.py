"""A sample in a few bytes: an exact digest of each field, and a rough sketch of its looks."""

import hashlib
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from numbers import Integral, Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset

SKETCH_SIZE = 16
# A sample may point to far more than was read for it, such as a whole graph or a mapped file.
MOST_ELEMENTS, MOST_PARTS, MOST_FIELDS, MOST_LEVELS = 2**25, 2**16, 16, 5
# Marks in a field's content:
UNSEEN = b"\0not seen\0"  # a part could not be looked at, so two such samples may still differ
REVISED = b"\0revised\0"  # a record without a version has read this part in another way


def fields_of(sample: Any) -> dict[str, Any]:
    """Such as the image and the label."""
    with suppress(Exception):
        if isinstance(sample, tuple | list) and not all(isinstance(x, Number) for x in sample):
            rest = {"rest": sample[MOST_FIELDS:]} if sample[MOST_FIELDS:] else {}
            return {str(place): value for place, value in enumerate(sample[:MOST_FIELDS])} | rest
        if parts := _parts(sample):
            return {str(key): value for key, value in parts.items()}
    return {"": sample}


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, type | Dataset | Tensor) or hasattr(value, "__array_interface__"):
        return None
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if hasattr(type(value), "stores") and hasattr(value, "to_dict"):  # PyTorch Geometric's graphs
        return value.to_dict()
    return getattr(value, "__dict__", None)


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.numel() > MOST_ELEMENTS:
            return None
        copy = value.detach().to("cpu", copy=True)
        return (copy.float() if copy.dtype == torch.bfloat16 else copy).numpy()
    if hasattr(value, "__array_interface__"):  # NumPy, and PIL images
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" and array.size <= MOST_ELEMENTS else None
    return None


def content(value: Any) -> bytes:
    """The same bytes in any process, and wherever the data lies. It never fails."""
    parts_left = MOST_PARTS

    def of(value: Any, level: int) -> bytes:
        nonlocal parts_left
        with suppress(Exception):
            if (single := _of_single(value)) is not None:
                return single
            items = _items(value)
            parts_left -= len(items)
            if level < MOST_LEVELS and parts_left >= 0:
                return b",".join(of(item, level + 1) for item in items)
        return UNSEEN + REVISED

    return of(value, 0)


def _of_single(value: Any) -> bytes | None:
    if isinstance(value, Tensor | np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if isinstance(value, Tensor) and value.layout != torch.strided:
        sparse = value.to_sparse_coo().coalesce()
        return REVISED + content([sparse.indices(), sparse.values()])
    if (array := _as_array(value)) is not None:
        return array.tobytes()
    if is_path(value):
        is_revised = isinstance(value, str) and " " in value and not value.startswith("/")
        return ascii(PurePath(value).name).encode() + REVISED * is_revised
    if isinstance(value, Number | str | bytes | None):
        return ascii(value).encode() + REVISED * (isinstance(value, str) and "/" in value)
    return None


def _items(value: Any) -> Collection[Any]:
    if isinstance(value, tuple | list | np.ndarray):
        return value
    if isinstance(value, Mapping):
        return value.values()
    if parts := _parts(value):
        return parts.values()
    raise TypeError("It shows nothing of itself.")


def is_path(value: Any) -> bool:
    """Text is one only if that file exists. A molecule or a date may have slashes too."""
    is_text = isinstance(value, str) and "/" in value and "\n" not in value
    return isinstance(value, PurePath) or (is_text and os.path.lexists(value))


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def is_label(value: Any) -> bool:
    """A class, an index or a file's name: other data has the same, so it names no sample."""
    is_single = isinstance(value, Tensor) and not value.shape
    return isinstance(value, Integral) or is_path(value) or (is_single and _is_whole(value))


def _is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def sketch(sample: Any) -> list[float]:
    """The largest field, shrunk to a few numbers. Resizing or normalising changes them little."""
    arrays = []
    for value in fields_of(sample).values():
        with suppress(Exception):
            arrays.append(_as_array(value))
    largest = max((a for a in arrays if a is not None), key=np.size, default=np.zeros(0))
    if largest.size == 0:
        return [0.0] * SKETCH_SIZE
    values = torch.tensor(np.nan_to_num(largest.real.astype("float32"))).squeeze()
    if values.ndim == 3:  # the channels are first or last
        values = values.mean(0 if values.shape[0] <= values.shape[2] else 2)
    if values.ndim == 2:
        return F.adaptive_avg_pool2d(values[None], 4).flatten().tolist()
    return F.adaptive_avg_pool1d(values.reshape(1, -1), SKETCH_SIZE).flatten().tolist()
