"""A sample in a few bytes: an exact digest of each field, and a rough sketch of its looks."""

import hashlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Number
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

SKETCH_SIZE = 16
LEAST_SKETCHES = 6  # with fewer, a likeness may be chance


def fields_of(sample: Any) -> dict[str, Any]:
    """Such as the image and the label."""
    if isinstance(sample, tuple | list) and not all(isinstance(x, Number) for x in sample):
        return {str(place): value for place, value in enumerate(sample[:16])}
    return {str(key): value for key, value in (_parts(sample) or {"": sample}).items()}


def _parts(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return None if _as_array(value) is not None else getattr(value, "__dict__", None)


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, Tensor):
        dense = value.detach().to_dense().to("cpu", copy=True)
        return (dense.float() if dense.dtype == torch.bfloat16 else dense).numpy()
    if hasattr(value, "__array_interface__"):  # NumPy, and PIL images
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" else None
    return None


def content(value: Any, depth: int = 0) -> bytes:
    """The same bytes in any process, and wherever the data lies."""
    if isinstance(value, Tensor | np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if (array := _as_array(value)) is not None:
        return array.tobytes()
    if isinstance(value, PurePath) or (isinstance(value, str) and _is_path(value)):
        return ascii(PurePath(value).name).encode()
    if isinstance(value, Number | str | bytes | None):
        return ascii(value).encode()
    parts = _parts(value) or {}
    items = value if isinstance(value, tuple | list | np.ndarray) else parts.values()
    return b",".join(content(item, depth + 1) for item in items) if depth < 5 else b""


def _is_path(text: str) -> bool:
    return "/" in text and "\n" not in text and (text[0] == "/" or " " not in text)


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), signed=True)


def is_whole_number(value: Any) -> bool:
    """A label or an index, which says nothing about which sample this is."""
    if isinstance(value, Tensor) and not value.shape:
        value = value.item()
    return isinstance(value, Integral)


def sketch(sample: Any) -> list[float]:
    """The largest field, shrunk to a few numbers. Resizing or normalising changes them little."""
    arrays = [_as_array(value) for value in fields_of(sample).values()]
    largest = max((a for a in arrays if a is not None), key=np.size, default=np.zeros(0))
    if largest.size == 0:
        return [0.0] * SKETCH_SIZE
    values = torch.tensor(np.nan_to_num(largest.real.astype("float32"))).squeeze()
    if values.ndim == 3:  # the channels are first or last
        values = values.mean(0 if values.shape[0] <= values.shape[2] else 2)
    if values.ndim == 2:
        return F.adaptive_avg_pool2d(values[None], 4).flatten().tolist()
    return F.adaptive_avg_pool1d(values.reshape(1, -1), SKETCH_SIZE).flatten().tolist()


def look_alike(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether most new sketches are nearer to their own old one than to any other."""
    if len(old) < LEAST_SKETCHES:
        return False

    def standardised(sketches: np.ndarray) -> np.ndarray:
        return (sketches - sketches.mean(0)) / (sketches.std(0) + 1e-12)

    distances = np.square(standardised(old)[:, None] - standardised(new)[None]).sum(2)
    return bool((distances.argmin(0) == np.arange(len(old))).mean() > 0.5)
