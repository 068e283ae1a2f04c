"""What a module keeps outside the GPU's memory, where a CUDA graph cannot advance it."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Callable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import torch_private


def digests(root: nn.Module, device: torch.device) -> dict[str, list[str]]:
    """By `Class.attribute`: values that change when the attribute, or anything inside it, does."""
    found = defaultdict(list)
    for module in root.modules():
        for name, value in torch_private.attributes(module).items():
            found[f"{type(module).__name__}.{name}"].append(_digest(value, device))
    return found


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, value in after.items() if before.get(name) != value]


class _Walker(pickle.Pickler):
    """pickle knows the way through containers, plain objects, arrays and random generators."""

    def __init__(self, write: Callable[[bytes], None], device: torch.device) -> None:
        super().__init__(SimpleNamespace(write=write))
        self.device = device

    def persistent_id(self, item: Any) -> str | None:
        if isinstance(item, torch.Generator):
            return str(item.get_state().tolist())
        if isinstance(item, Tensor) and item.device != self.device:
            return f"{id(item)} {torch_private.times_changed(item)}"
        if isinstance(item, Tensor):  # a graph follows changes in place, but not `x.data = y`
            return f"{id(item)} {item.data_ptr()}"
        opaque = isinstance(item, nn.Module | FunctionType | ModuleType | type)
        return str(id(item)) if opaque else None


def _digest(value: Any, device: torch.device) -> str:
    digest = hashlib.sha256()
    try:
        _Walker(digest.update, device).dump(value)
    except Exception:  # an open file or a lock, say: only its replacement can be seen
        return str(id(value))
    return digest.hexdigest()
