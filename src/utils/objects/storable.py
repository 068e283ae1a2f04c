"""Lets a checkpoint hold common values that `torch.load(weights_only=True)` would reject.

`pack` turns each into a dict of plain values, and `unpack` turns it back. Any other such value is
an error that names it, so that no checkpoint is written that cannot be opened.
"""

import io
import random
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import seeding
from ..dtensors import is_dtensor
from ..errors import Refused
from ..trees import tree_map

TAG = "__packed__"
_PLAIN = (type(None), bool, int, float, str, Tensor, nn.Parameter)
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def _pack_array(array: Any) -> tuple:
    numeric = array.dtype.kind in "biufc"
    return array.dtype.str, torch.tensor(array.copy()) if numeric else array.tolist()


def _unpack_array(packed: tuple) -> np.ndarray:
    dtype, values = packed
    return np.array(values.numpy() if isinstance(values, Tensor) else values, dtype)


def _with_state(made: Any, set_state: str, state: Any) -> Any:
    getattr(made, set_state)(state)
    return made


def _unpack_numpy_generator(state: dict) -> np.random.Generator:
    kinds = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}
    bits = kinds[state["bit_generator"]]()
    bits.state = state
    return np.random.Generator(bits)


def _unpack_torch_generator(packed: tuple) -> torch.Generator:
    device, state = packed
    gpu = torch.accelerator.current_accelerator(check_available=True)
    if device == "cpu" or (gpu and gpu.type == device):
        return torch.Generator(device).set_state(state)
    # A CPU's generator cannot take a GPU's state, so that becomes its seed.
    return torch.Generator().manual_seed(seeding.derive(*state.tolist()))


# By the name in the file: the type, the way to plain values, and the way back.
_CONVERSIONS: dict[str, tuple[type, Callable, Callable]] = {
    "array": (np.ndarray, _pack_array, _unpack_array),
    "number": (np.floating, lambda x: _pack_array(np.array(x)), lambda x: _unpack_array(x)[()]),
    "path": (Path, str, Path),
    "set": (set, list, set),
    "deque": (deque, lambda x: (list(x), x.maxlen), lambda x: deque(*x)),
    "defaultdict": (
        defaultdict,
        lambda x: (x.default_factory.__name__, dict(x)),
        lambda x: defaultdict(_FACTORIES[x[0]], x[1]),
    ),
    "random": (
        random.Random,
        random.Random.getstate,
        lambda x: _with_state(random.Random(), "setstate", x),
    ),
    "RandomState": (
        np.random.RandomState,
        np.random.RandomState.get_state,
        lambda x: _with_state(np.random.RandomState(), "set_state", x),
    ),
    "numpy generator": (
        np.random.Generator,
        lambda x: x.bit_generator.state,
        _unpack_numpy_generator,
    ),
    "torch generator": (
        torch.Generator,
        lambda x: (x.device.type, x.get_state()),
        _unpack_torch_generator,
    ),
}


def pack(value: Any, where: str = "") -> Any:
    """`where` names the value in an error."""
    if type(value) in _PLAIN or is_dtensor(value):  # shard_files.py takes those out
        return value
    if type(value) in (dict, OrderedDict):
        inside = f"{where}." if where else ""
        return type(value)({_key(k, where): pack(v, f"{inside}{k}") for k, v in value.items()})
    if type(value) in (list, tuple):
        return type(value)(pack(item, f"{where}[{place}]") for place, item in enumerate(value))
    if isinstance(value, np.generic) and not isinstance(value, np.float32 | np.float16):
        return pack(value.item(), where)  # Python has a type that is just as good
    if isinstance(value, torch.torch_version.TorchVersion):
        return str(value)
    odd_default = (
        isinstance(value, defaultdict) and value.default_factory not in _FACTORIES.values()
    )
    for name, (kind, to_plain, _) in _CONVERSIONS.items():
        if isinstance(value, kind) and not odd_default:
            return {TAG: name, "value": pack(to_plain(value), where)}
    return _checked(value, where)


def unpack(value: Any) -> Any:
    def is_packed(part: Any) -> bool:
        return type(part) is dict and TAG in part

    def convert(_: str, part: Any) -> Any:
        return _CONVERSIONS[part[TAG]][2](unpack(part["value"])) if is_packed(part) else part

    return tree_map(convert, value, is_packed)


def _key(key: Any, where: str) -> Any:
    if isinstance(key, np.generic):
        return key.item()
    return key if type(key) in _PLAIN else _checked(key, f"A key of {where}")


def _checked(value: Any, where: str) -> Any:
    """Asks torch itself, since a library may have told it to allow more types."""
    file = io.BytesIO()
    try:
        torch.save(value, file)
        torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
    except Exception:
        raise Refused(
            f"{where} is a {type(value).__name__}, which a checkpoint cannot hold. Keep that "
            "state as tensors, arrays, numbers or text, in lists and dicts."
        ) from None
    return value
