"""Goes through nested containers, such as a config or a batch. It needs no torch."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any


def tree_map(
    change: Callable[[str, Any], Any],
    tree: Any,
    is_leaf: Callable[[Any], bool] = lambda _: False,
    key: str = "",
) -> Any:
    """A copy of `tree`. `change` gets each leaf after its key, such as "model.widths.0"."""

    def mapped(name: Any, part: Any) -> Any:
        return tree_map(change, part, is_leaf, f"{key}.{name}" if key else str(name))

    if is_leaf(tree):
        return change(key, tree)
    if isinstance(tree, tuple | list):
        items = [mapped(place, item) for place, item in enumerate(tree)]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, Mapping):
        changed = copy.copy(tree) if isinstance(tree, MutableMapping) else {}
        for name, item in tree.items():
            changed[name] = mapped(name, item)
        return changed
    if isinstance(tree, SimpleNamespace) or (is_dataclass(tree) and not isinstance(tree, type)):
        holder = copy.copy(tree)
        for name in [field.name for field in fields(tree)] if is_dataclass(tree) else vars(tree):
            object.__setattr__(holder, name, mapped(name, getattr(tree, name)))  # frozen ones too
        return holder
    return change(key, tree)


def leaves(tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> dict[str, Any]:
    """By their keys."""
    found: dict[str, Any] = {}
    tree_map(found.setdefault, tree, is_leaf)
    return found


def flatten(config: Mapping[str, Any]) -> dict[str, Any]:
    """`{"a": {"b": 1}}` as `{"a.b": 1}`. A list is one value, and so is an empty section."""
    return leaves(config, lambda part: not (isinstance(part, Mapping) and part)) if config else {}


def is_no_plain_container(value: Any) -> bool:
    """An `is_leaf` that leaves subclasses alone. Their constructors may look at their items."""
    return type(value) not in (dict, list, tuple)
