"""The one way through Python objects: containers, modules and plain objects.

It finds what training has changed in a task, and the random generators of a dataset. It does not
enter what it could not put back, such as an open file, a lock or a function.
"""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import cache
from pathlib import PurePath
from types import CodeType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .. import seeding, torch_private
from ..project import is_own

PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
CONTAINERS = (dict, list, tuple, deque, set, frozenset)
VALUES = (np.generic, Enum, Fraction, Decimal, PurePath, torch.dtype, torch.device)  # never change
_NEVER_ENTERED = (Tensor, np.ndarray, DataLoader, type, *VALUES, *seeding.GENERATORS)

Parts = dict[Any, Any]  # by a dict's key, an item's place or an attribute's name
PartsOf = Callable[[Any], Parts | None]


def parts(value: Any) -> Parts | None:
    """What `value` holds. None for what is not entered."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, set | frozenset):  # its own order differs from process to process
        return dict(enumerate(sorted(value, key=repr)))
    if isinstance(value, CONTAINERS):
        return dict(enumerate(value))
    if isinstance(value, nn.Module):
        return torch_private.namespace(value)
    if isinstance(value, type) and is_own(value.__module__):
        return {
            name: item
            for name, item in vars(value).items()
            if not (name.startswith("__") or hasattr(type(item), "__get__"))  # such as a method
        }
    kind: Any = type(value)
    if not is_plain_class(kind):
        return None
    slots = {name: getattr(value, name) for name in _slots(kind) if hasattr(value, name)}
    return getattr(value, "__dict__", {}) | slots


def walk(
    roots: Mapping[str, Any], parts_of: PartsOf = parts
) -> Iterator[tuple[str, Any, Parts | None]]:
    """Each object that can be reached, once: its shortest path, itself, and its parts."""
    queue, seen = deque(roots.items()), {}
    while queue:
        path, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value  # or a new object might get its id
        found = parts_of(value)
        yield path, value, found
        if found is None:
            continue
        is_container = isinstance(value, CONTAINERS)
        for place, (key, item) in enumerate(found.items()):
            if type(item) not in PLAIN:
                label = repr(key) if type(key) in PLAIN else f"#{place}"
                queue.append((f"{path}[{label}]" if is_container else f"{path}.{key}", item))
        if is_container and getattr(value, "__dict__", None):  # a subclass with attributes
            queue.append((f"{path}.__dict__", vars(value)))
        kind: Any = type(value)
        queue += _own_classes(kind)  # a class has attributes too


def fill(container: Any, items: Parts) -> None:
    """Gives a container these parts, in place of its own."""
    container.clear()
    if isinstance(container, dict):
        for key, item in items.items():
            container[key] = item
    elif isinstance(container, set):
        container.update(items.values())
    else:
        container.extend(items.values())


def set_attribute(owner: Any, name: str, value: Any) -> None:
    """Goes around `__setattr__`, which a frozen dataclass would refuse."""
    if isinstance(owner, nn.Module):
        torch_private.home_of(owner, name, value)[name] = value
    elif isinstance(owner, type):
        setattr(owner, name, value)
    elif name in _slots(owner.__class__):
        object.__setattr__(owner, name, value)
    else:
        vars(owner)[name] = value


def remove_attribute(owner: Any, name: str) -> None:
    if hasattr(owner, name):
        (delattr if isinstance(owner, type | nn.Module) else object.__delattr__)(owner, name)


@cache
def is_plain_class(kind: Any) -> bool:
    """Whether an object of this class is no more than its attributes."""
    if kind in (SimpleNamespace, Namespace):
        return True
    if issubclass(kind, _NEVER_ENTERED) or not (kind.__dictoffset__ or _slots(kind)):
        return False
    if is_own(kind.__module__):
        return True
    is_of_python = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not (is_of_python or is_resource(kind))


def is_resource(kind: type) -> bool:
    """Such as a file, a lock, a progress bar or a connection."""
    return any(hasattr(kind, method) for method in ("close", "__exit__", "__del__"))


@cache
def _slots(kind: type) -> list[str]:
    classes = (each for each in kind.__mro__ if "__slots__" in vars(each))
    found = (item for each in classes for item in vars(each).items())
    return [name for name, value in found if isinstance(value, MemberDescriptorType)]


@cache
def _own_classes(kind: type) -> list[tuple[str, type]]:
    own = (each for each in kind.__mro__ if is_own(each.__module__))
    return [(f"{each.__module__}.{each.__qualname__}", each) for each in own]


def names_in(code: CodeType) -> set[str]:
    """The globals and attributes that a function's code mentions."""
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*map(names_in, inner))


def is_block(parent: nn.Module, child: nn.Module) -> bool:
    """A model's block stands in a list, and has weights in layers of its own."""
    lists = (nn.ModuleList, nn.Sequential)
    has_layers = any(next(layer.parameters(), None) is not None for layer in child.children())
    holds_blocks = isinstance(child, lists) and all([*p.children()] for p in child.children())
    return isinstance(parent, lists) and has_layers and not holds_blocks
