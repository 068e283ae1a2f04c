"""What a task holds at one moment. Later, it says what has changed since, and can undo that."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from .. import torch_private
from . import contents, walking
from .walking import CONTAINERS, PLAIN, Parts, PartsOf

GONE = object()  # in place of an attribute that was deleted, or did not exist yet


class Change(NamedTuple):
    path: str  # of an object in the snapshot
    attribute: str | None  # None if the object is a container, tensor, array or generator
    value: Any  # what the attribute, or else the object, is now

    @property
    def name(self) -> str:
        return self.path if self.attribute is None else f"{self.path}.{self.attribute}"


def copy_unless_large(value: Any) -> Any:
    """A large table then costs no memory. A change to it is seen, but cannot be undone."""
    return contents.digest(value) if contents.is_large(value) else contents.copy_of(value)


class Snapshot:
    def __init__(
        self,
        roots: Mapping[str, Any],
        remember: Callable[[Any], Any] = contents.copy_of,  # gives a copy, or a text to compare
        parts_of: PartsOf = walking.parts,
        left_alone: Collection[int] = (),  # the ids of tensors that someone else looks after
    ) -> None:
        self.remember, self.parts_of, self.left_alone = remember, parts_of, left_alone
        self.objects: dict[str, Any] = {}  # by path, as the next two are
        self.parts: dict[str, Parts] = {}
        self.contents: dict[str, Any] = {}
        self.extra_states: dict[nn.Module, Any] = {}
        for path, value, found in walking.walk(roots, parts_of):
            self.objects[path] = value
            if found is not None:
                self.parts[path] = found
            elif id(value) not in left_alone and contents.can_change(value):
                self.contents[path] = remember(value)
        self.paths = {id(value): path for path, value in self.objects.items()}

    @classmethod
    def of(
        cls,
        task: nn.Module,
        others: Mapping[str, Any] | None = None,
        *,
        with_buffers: bool = False,
        remember: Callable[[Any], Any] = contents.copy_of,
    ) -> "Snapshot":
        """Of the attributes of `task` and its modules, and of `others`. Never of the weights.

        `with_buffers` adds the rest of its state dict: the persistent buffers and the extra state.
        """
        modules = dict(task.named_modules(prefix="task"))
        tensors: dict[str, Any] = {"task.steps_done": getattr(task, "steps_done", None)}
        for path, module in modules.items():
            own = torch_private.own_parameters(module)
            own = own if with_buffers else own | torch_private.persistent_buffers(module)
            tensors |= {f"{path}.{name}": each for name, each in own.items()}
        left_alone = set(map(id, tensors.values()))
        parts_of = partial(_parts_in, set(map(id, modules.values())), left_alone, with_buffers)
        made = cls(modules | tensors | dict(others or {}), remember, parts_of, left_alone)
        for module in filter(has_extra_state, modules.values()) if with_buffers else ():
            made.extra_states[module] = deepcopy(module.get_extra_state())
        return made

    def replaced(self) -> Iterator[Change]:
        """The attributes and containers that hold other objects now. It waits for no device."""
        return self._where_parts_differ(_is_same)

    def changes(self, ignored: Collection[int] = ()) -> list[Change]:
        """All that has another value now, except for the tensors with the `ignored` ids."""
        found = list(self._where_parts_differ(self._is_equal))
        for path, before in self.contents.items():
            if id(now := self.objects[path]) not in ignored and self.has_changed(now, before):
                found.append(Change(path, None, now))
        return found

    def has_changed(self, value: Any, remembered: Any) -> bool:
        if isinstance(remembered, str):
            return self.remember(value) != remembered
        is_alike = isinstance(value, Tensor) and contents.are_alike(value, remembered)
        if is_alike and value.equal(remembered):  # quicker, but a NaN equals nothing
            return False
        return contents.digest(value) != contents.digest(remembered)

    def restore(self) -> None:
        """In place, so that whatever shares an object still does."""
        for module, state in self.extra_states.items():
            module.set_extra_state(deepcopy(state))
        for path, attribute, _ in list(self.replaced()):
            owner, before = self.objects[path], self.parts[path]
            if attribute is None:
                walking.fill(owner, before)
            elif attribute in before:
                walking.set_attribute(owner, attribute, before[attribute])
            else:
                walking.remove_attribute(owner, attribute)
        for path, copy in self.contents.items():
            if not isinstance(copy, str):
                contents.overwrite(self.objects[path], copy)

    def _where_parts_differ(self, is_alike: Callable[[Any, Any], bool]) -> Iterator[Change]:
        for path, before in self.parts.items():
            owner = self.objects[path]
            now = self.parts_of(owner) or {}
            if isinstance(owner, CONTAINERS):
                old, new = [*before, *before.values()], [*now, *now.values()]
                if len(old) != len(new) or not all(map(is_alike, old, new)):
                    yield Change(path, None, owner)
                continue
            for name in before | now:
                if not is_alike(before.get(name, GONE), now.get(name, GONE)):
                    yield Change(path, name, now.get(name, GONE))

    def _is_equal(self, before: Any, now: Any) -> bool:
        """A cache may be filled again with the same values, and a table be moved to the GPU."""
        if _is_same(before, now):
            return True
        if type(before) is not type(now) or type(now) in PLAIN or id(now) in self.paths:
            return False
        return self.fingerprint(before, id) == self.fingerprint(now, id)

    def fingerprint(self, value: Any, mark: Callable[[Any], Any] = type) -> str:
        return fingerprint(value, mark, self.left_alone, self.parts_of)


def fingerprint(
    value: Any,
    mark: Callable[[Any], Any] = id,  # stands for what cannot be looked into
    left_alone: Collection[int] = (),
    parts_of: PartsOf = walking.parts,
) -> str:
    """Of all the values inside `value`."""
    hashed = hashlib.sha256()
    for path, item, found in walking.walk({"": value}, parts_of):
        if found is not None:
            described: Any = [each for pair in found.items() for each in pair if _is_simple(each)]
        elif id(item) not in left_alone and contents.has_content(item):
            described = contents.digest(item)
        else:
            described = item if _is_simple(item) else mark(item)
        hashed.update(ascii((path, type(item).__name__, described)).encode())
    return hashed.hexdigest()


def _is_simple(value: Any) -> bool:
    return type(value) in PLAIN or isinstance(value, walking.VALUES)


def _is_same(before: Any, now: Any) -> bool:
    if before is now:
        return True
    if type(before) is not type(now) or type(now) not in PLAIN:
        return False
    return before == now or (type(now) is float and math.isnan(before) and math.isnan(now))


def _parts_in(modules: set[int], weights: set[int], with_buffers: bool, value: Any) -> Parts | None:
    """`walking.parts`, without what the engine saves in another way."""
    if id(value) in modules:
        saved = () if with_buffers else torch_private.persistent_buffers(value)
        return {k: v for k, v in torch_private.own_values(value).items() if k not in saved}
    groups = value.param_groups if isinstance(value, Optimizer) else ()
    if any(id(weight) in weights for group in groups for weight in group["params"]):
        return None  # a task may keep hold of one of the engine's optimizers
    return walking.parts(value)


def has_extra_state(module: nn.Module) -> bool:
    return type(module).get_extra_state is not nn.Module.get_extra_state
