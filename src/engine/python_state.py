"""Notices what a module changes in Python, which no CUDA graph replays and no checkpoint holds."""

import hashlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..utils import dtensors, torch_private
from ..utils.logging.console import warn


def digests(
    modules: Iterable[nn.Module],
    device: torch.device | None,
    values_of: Callable[[nn.Module], dict[str, Any]] = torch_private.attributes,
) -> dict[str, list[str]]:
    """By `Class.attribute`: values that change when the attribute, or anything inside it, does.

    Changes in place to tensors on `device` do not count. With None, a tensor's content counts.
    """
    found, listed = defaultdict(list), list(modules)
    known = {id(part) for module in listed for part in module.modules()}
    for module in listed:
        for name, value in values_of(module).items():
            found[f"{type(module).__name__}.{name}"].append(digest(value, device, known))
    return found


def changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    return [name for name, value in after.items() if before.get(name) != value]


def digest(value: Any, device: torch.device | None = None, known: set[int] | None = None) -> str:
    """With `known`, the ids of the task's own modules, it also looks into any other module."""
    hashed = hashlib.sha256()
    try:
        _Walker(hashed.update, device, known).dump(value)
    except Exception:  # an open file or a lock, say: only its replacement can be seen
        return str(id(value))
    return hashed.hexdigest()


class _Walker(pickle.Pickler):
    """pickle knows the way through containers, plain objects, arrays and random generators."""

    def __init__(
        self, write: Callable[[bytes], None], device: torch.device | None, known: set[int] | None
    ) -> None:
        super().__init__(SimpleNamespace(write=write))
        self.device, self.known = device, known

    def persistent_id(self, item: Any) -> str | None:
        if isinstance(item, torch.Generator):
            return str(item.get_state().tolist())
        if isinstance(item, Tensor):
            return self._of_tensor(item)
        if isinstance(item, nn.Module) and self.known is not None and id(item) not in self.known:
            # Such as a metric object in a plain dict.
            parts = list(item.modules())
            values = [torch_private.own_values(part) for part in parts]
            return digest(values, self.device, self.known | set(map(id, parts)))
        opaque = isinstance(item, nn.Module | FunctionType | ModuleType | type)
        return str(id(item)) if opaque else None

    def _of_tensor(self, tensor: Tensor) -> str:
        if tensor.device == self.device:  # a graph follows changes in place, but not `x.data = y`
            return f"{id(tensor)} {tensor.data_ptr()}"
        if self.device is not None or isinstance(tensor, nn.Parameter):
            return f"{id(tensor)} {torch_private.times_changed(tensor)}"
        # A copy, since `numpy` would fix the size of the tensor's memory for good.
        copy = dtensors.local(tensor).detach().to("cpu", copy=True)
        content = copy.flatten().contiguous().view(torch.uint8)
        return f"{copy.dtype} {copy.shape} {hashlib.sha256(content.numpy().data).hexdigest()}"


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state


class UnsavedState:
    """What these modules keep outside their state dicts."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.before = digests(modules, None, _unsaved_values)

    def warn_of_changes(self, who: str, on_ranks: str) -> None:
        if changed := changes(self.before, digests(self.modules, None, _unsaved_values)):
            warn(
                f"{who} changes {', '.join(changed[:3])} in Python. {on_ranks}, and a resumed run "
                "starts it anew. If training depends on it, keep it in a buffer."
            )


def _unsaved_values(module: nn.Module) -> dict[str, Any]:
    if has_extra_state(module):
        return {}
    saved, unsaved = {*torch_private.persistent_buffers(module), "steps_done"}, {}
    for name, value in torch_private.own_values(module).items():
        derived = isinstance(value, Tensor) and value.requires_grad  # anew in each step
        if not (name in saved or derived or getattr(type(module), name, None) is value):
            unsaved[name] = value
    return unsaved
