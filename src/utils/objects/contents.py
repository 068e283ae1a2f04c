"""Tensors, arrays and random generators: what a walk does not enter, but can copy and compare."""

import copy
import hashlib
import random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .. import dtensors, seeding, torch_private
from ..deferred import Deferred

LARGE = 2**20  # bytes
_ROW = 1021  # odd, so that a row of equal numbers does not add up to zero
_WHOLE_NUMBERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def has_content(value: Any) -> bool:
    """False for all else, and for a tensor or an array whose values lie elsewhere."""
    if isinstance(value, Tensor):
        if dtensors.is_dtensor(value) or isinstance(value, Deferred) or is_lazy(value):
            return False
        if value.is_meta or value.is_nested or value.is_quantized:
            return False
        if value.layout != torch.strided or value.numel() == 0:
            return True
        return value.untyped_storage().nbytes() > 0  # its memory may have been freed
    if isinstance(value, np.ndarray):
        return not isinstance(value, np.memmap) and value.dtype.kind in "biufcU"
    is_generator = isinstance(value, seeding.GENERATORS) and not seeding.is_global(value)
    return is_generator and not isinstance(value, random.SystemRandom)


def can_change(value: Any) -> bool:
    """Whether it can be overwritten in place. An expanded tensor's elements share their memory."""
    if not has_content(value):
        return False
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.grad_fn is not None or value.is_inference():
            return False
        return not any(s == 0 and n > 1 for s, n in zip(value.stride(), value.shape, strict=True))
    return not isinstance(value, np.ndarray) or value.flags.writeable


def is_large(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size() > LARGE
    return isinstance(value, np.ndarray) and value.nbytes > LARGE


def copy_of(value: Any, device: torch.device | None = None) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to(device or value.device, copy=True)
    return copy.deepcopy(value)


def overwrite(value: Any, source: Any) -> None:
    """In place, since others may hold `value` too."""
    if isinstance(value, Tensor):
        if are_alike(value, source):
            value.data.copy_(source)
        else:
            value.data = copy_of(source, value.device)
    elif isinstance(value, np.ndarray):
        if value.shape != source.shape:
            value.resize(source.shape, refcheck=False)
        value[...] = source
    else:
        seeding.copy_state(source, to=value)


def as_view(value: Any) -> tuple | None:
    """If it shares another's memory: that one, and its own shape, strides and offset there."""
    if (tensor := torch_private.base_of_view(value)) is not None:
        return tensor, list(value.shape), list(value.stride()), value.storage_offset()
    base = value.base if type(value) is np.ndarray else None
    if type(base) is np.ndarray and base.dtype == value.dtype and base.flags.c_contiguous:
        return base, list(value.shape), list(value.strides), value.ctypes.data - base.ctypes.data
    return None


def view_of(base: Any, shape: list[int], strides: list[int], offset: int) -> Any:
    if isinstance(base, Tensor):
        return base.as_strided(shape, strides, offset)
    if not has_content(base):
        raise LookupError("Today's code has no array there.")
    return np.ndarray(shape, base.dtype, base, offset, strides)


def are_alike(one: Tensor, other: Tensor) -> bool:
    return (one.shape, one.dtype, one.layout) == (other.shape, other.dtype, other.layout)


def digest(value: Any) -> str:
    """Tells contents apart, on any device and in any process."""
    if isinstance(value, Tensor):
        parts = [value.detach()]
        if value.layout != torch.strided:
            sparse = parts[0].to_sparse_coo().coalesce()
            parts = [sparse.indices(), sparse.values()]
        content = f"{value.dtype} {list(value.shape)}".encode() + b"".join(map(_summed_up, parts))
    elif isinstance(value, np.ndarray):
        content = f"{value.dtype.str} {value.shape}".encode() + value.tobytes()
    else:
        content = seeding.state_of(value)
    return hashlib.sha256(content).hexdigest()[:32]


def _summed_up(tensor: Tensor) -> bytes:
    """Its bits. Of a large tensor, only the sums of their rows and columns leave the device."""
    flat = tensor.resolve_conj().resolve_neg().flatten()
    flat = flat if flat.stride() == (1,) else flat.clone(memory_format=torch.contiguous_format)
    bits = flat.view(_WHOLE_NUMBERS[flat.element_size()])
    if len(bits) > 4 * _ROW:
        rest = len(bits) % _ROW
        table = bits[rest:].view(-1, _ROW)
        wide = torch.promote_types(bits.dtype, torch.int32)  # an overflow does no harm
        bits = torch.cat([bits[:rest], table.sum(0, dtype=wide), table.sum(1, dtype=wide)])
    # A copy, since `numpy` would fix the size of the tensor's memory for good.
    return bits.to("cpu", copy=True).numpy().tobytes()
