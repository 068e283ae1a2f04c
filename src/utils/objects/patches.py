"""The changes since a snapshot as plain data, for a checkpoint or for another rank.

An entry is a `Change` whose value is encoded: as itself, or as a tuple that begins with a tag.
An object that the snapshot knew is named by its path, so it is restored in place.
"""

import io
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import reduce
from pathlib import PosixPath
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .. import secrets, torch_private
from ..project import import_library, is_own
from . import contents, walking
from .snapshot import GONE, Change, Snapshot
from .walking import CONTAINERS, PLAIN

_OF_PYTHON = (*CONTAINERS, OrderedDict, Counter, defaultdict, SimpleNamespace, Namespace)
_FROM_TEXT = {kind.__name__: kind for kind in (Fraction, Decimal, PosixPath, torch.device)}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
CPU = torch.device("cpu")


@dataclass
class Patch:
    entries: list[tuple] = field(default_factory=list)
    # Tensors, arrays and generators, by digest. So what several ranks have is stored once.
    contents: dict[str, Any] = field(default_factory=dict)
    lost: list[str] = field(default_factory=list)  # the changes that could not be encoded
    resources: list[str] = field(default_factory=list)  # those that hold an open file or the like

    def on_cpu(self, without: Collection[str] = ()) -> "Patch":
        """Until this is called, the patch shares its contents with the task."""
        copies = {k: contents.copy_of(v, CPU) for k, v in self.contents.items() if k not in without}
        return Patch(self.entries, copies)


class _LeftOut(Exception):
    """An activation or a secret. A run does not miss it."""


class _Resource(_LeftOut):
    """Such as an open file, which a resumed run has to open again."""


class _Lost(_LeftOut):
    """Anything else that cannot be encoded."""


def encode(since: Snapshot, changes: Iterable[Change], caches: Collection[str]) -> Patch:
    """`caches` names the attributes that every forward pass fills anew."""
    encoder = _Encoder(since)
    for change in changes:
        # A new task has that hook again, as a lazy layer does, and needs the handle to remove it.
        if isinstance(since.parts.get(change.path, {}).get(change.attribute), RemovableHandle):
            continue
        encoder.name, encoder.in_cache = change.name, change.name in caches
        with encoder.trying():
            encoder.patch.entries.append((change.path, change.attribute, encoder.entry(change)))
    return encoder.patch


class _Encoder:
    def __init__(self, since: Snapshot) -> None:
        self.since, self.patch, self.secrets = since, Patch(), secrets.known()
        self.new: dict[int, tuple[int, Any]] = {}  # by id: each new object, with its number
        self.name, self.in_cache = "", False  # of the change that is being encoded

    @contextmanager
    def trying(self) -> Iterator[None]:
        """What fails inside leaves no trace in the patch."""
        tables: list[dict] = [self.new, self.patch.contents]
        sizes = list(map(len, tables))
        try:
            yield
        except (_LeftOut, RecursionError) as error:
            for table, size in zip(tables, sizes, strict=True):
                while len(table) > size:
                    table.popitem()
            if type(error) is _Resource:
                self.patch.resources.append(self.name)
            elif type(error) is not _LeftOut:
                self.patch.lost.append(self.name)

    def entry(self, change: Change) -> Any:
        owner, name, value = self.since.objects[change.path], change.attribute, change.value
        if name is None:
            return self._items(value) if isinstance(value, CONTAINERS) else self._content(value)
        if value is GONE:
            return ("gone",)
        is_buffer = isinstance(owner, nn.Module) and torch_private.is_buffer(owner, name)
        return ("buffer", self._value(value)) if is_buffer else self._value(value)

    def _value(self, value: Any) -> Any:
        kind = type(value)
        if kind in (str, bytes) and any(secret in str(value) for secret in self.secrets):
            raise _LeftOut
        if kind is bytes:
            return "bytes", value.decode("latin-1")
        if kind in PLAIN or kind is torch.dtype:
            return value
        if kind in _FROM_TEXT.values():
            return "text", kind.__name__, str(value)
        if isinstance(value, Enum):
            return "enum", _name_of(kind), self._value(value.value)
        if isinstance(value, np.generic):
            return "scalar", self._content(np.array(value))
        if id(value) in self.since.paths:
            return "known", self.since.paths[id(value)]
        if id(value) in self.new:
            return "again", self.new[id(value)][0]
        if (view := contents.as_view(value)) and id(view[0]) in self.since.paths:
            return "view", self.since.paths[id(view[0])], *view[1:]
        number = len(self.new)
        self.new[id(value)] = number, value
        if isinstance(value, Tensor | np.ndarray) or contents.has_content(value):
            return "new", number, self._content(value)
        return "new", number, self._object(value)

    def _content(self, value: Any) -> tuple:
        is_tensor = isinstance(value, Tensor)
        is_activation = is_tensor and (self.in_cache or value.grad_fn is not None)
        if is_activation and (contents.is_large(value) or not contents.has_content(value)):
            raise _LeftOut if self.in_cache else _Lost  # it may be a recurrent state
        if not contents.has_content(value):
            raise _Lost
        self.patch.contents[digest := contents.digest(value)] = value
        if not is_tensor:
            return "content", digest
        trains = value.requires_grad and value.is_leaf
        return "tensor", digest, not value.is_cpu, trains, isinstance(value, nn.Parameter)

    def _object(self, value: Any) -> tuple:
        kind, parts = type(value), self.since.parts_of(value)
        if parts is None:
            raise _Resource if walking.is_resource(kind) and not is_iterator(value) else _Lost
        if isinstance(value, CONTAINERS):
            factory = getattr(value, "default_factory", None)
            if getattr(value, "__dict__", None) or factory not in (None, *_FACTORIES.values()):
                raise _Lost
            option = factory.__name__ if factory else getattr(value, "maxlen", None)
            return "container", _name_of(kind), option, self._items(value)
        try:
            return "object", _name_of(kind), [(k, self._value(v)) for k, v in parts.items()]
        except _LeftOut:  # half an object would be worse than none
            raise (_LeftOut if self.in_cache else _Lost) from None

    def _items(self, container: Any) -> tuple:
        parts = walking.parts(container) or {}
        if not isinstance(container, dict):
            return "sequence", list(map(self._value, parts.values()))
        pairs = []
        for key, item in parts.items():
            with self.trying():  # the other keys are still of use
                pairs.append((self._value(key), self._value(item)))
        return "pairs", pairs


def apply(patch: Patch, to: Snapshot, device: torch.device) -> None:
    """Makes the changes to the objects of a snapshot, which may be another process's."""
    decoder = _Decoder(patch, to, device)
    for path, name, encoded in patch.entries:
        with suppress(LookupError):  # today's code no longer has that object or that class
            decoder.make_change(path, name, encoded)


class _Decoder:
    def __init__(self, patch: Patch, snapshot: Snapshot, device: torch.device) -> None:
        self.contents, self.objects, self.device = patch.contents, snapshot.objects, device
        self.new: dict[int, Any] = {}

    def make_change(self, path: str, name: str | None, encoded: Any) -> None:
        value, owner = self._value(encoded), self.objects[path]
        if name is None and isinstance(owner, CONTAINERS):
            walking.fill(owner, value)
        elif name is None:
            contents.overwrite(owner, value)
        elif value is GONE:
            walking.remove_attribute(owner, name)
        elif type(encoded) is tuple and encoded[0] == "buffer" and not hasattr(owner, name):
            owner.register_buffer(name, value, persistent=False)
        else:
            walking.set_attribute(owner, name, value)

    def _value(self, encoded: Any, number: int = -1) -> Any:
        """`number` is that of a new object, which may hold itself."""
        if type(encoded) is not tuple:
            return encoded
        match encoded:
            case ("gone",):
                return GONE
            case ("buffer", value):
                return self._value(value)
            case ("bytes", text):
                return text.encode("latin-1")
            case ("text", kind, text):
                return _FROM_TEXT[kind](text)
            case ("enum", kind, value) if issubclass(_class_named(kind), Enum):
                return _class_named(kind)(self._value(value))
            case ("scalar", array):
                return self._value(array)[()]
            case ("known", path):
                return self.objects[path]
            case ("view", path, *layout):
                return contents.view_of(self.objects[path], *layout)
            case ("again", number):
                return self.new[number]
            case ("new", number, value):
                self.new[number] = self._value(value, number)
                return self.new[number]
            case ("content", digest):
                return contents.copy_of(self.contents[digest])
            case ("tensor", digest, on_device, trains, is_parameter):
                tensor = contents.copy_of(self.contents[digest], self.device if on_device else CPU)
                return (
                    nn.Parameter(tensor, trains) if is_parameter else tensor.requires_grad_(trains)
                )
            case ("sequence", items):
                return dict(enumerate(map(self._value, items)))
            case ("pairs", pairs):
                return {self._value(key): self._value(item) for key, item in pairs}
            case ("container", kind, option, items):
                return self._container(_class_named(kind), option, items, number)
            case ("object", kind, attributes):
                kind = _class_named(kind)
                made = self.new[number] = kind.__new__(kind)
                for name, value in attributes:
                    walking.set_attribute(made, name, self._value(value))
                return made
        raise LookupError(encoded[0])

    def _container(self, kind: Any, option: Any, items: tuple, number: int) -> Any:
        if kind is torch.Size or kind is frozenset:
            return kind(self._value(items).values())
        if issubclass(kind, tuple):
            return tuple.__new__(kind, self._value(items).values())
        made = self.new[number] = kind.__new__(kind)
        if isinstance(made, deque):
            deque.__init__(made, maxlen=option)
        elif isinstance(made, defaultdict):
            made.default_factory = option and _FACTORIES[option]
        walking.fill(made, self._value(items))
        return made


def is_iterator(value: Any) -> bool:
    """No checkpoint can hold its position."""
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _name_of(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    with suppress(LookupError):
        if _class_named(name) is kind:
            return name
    raise _Lost


def _class_named(name: str) -> Any:
    """A checkpoint may be a stranger's. So only such classes are made as hold data, or layers."""
    module, _, inside = name.partition(":")
    for kind in (*_OF_PYTHON, torch.Size):
        if (kind.__module__, kind.__qualname__) == (module, inside):
            return kind
    try:
        found: Any = reduce(getattr, inside.split("."), import_library(module))
    except (ImportError, AttributeError):
        raise LookupError(name) from None
    if isinstance(found, type) and not hasattr(found, "__del__"):
        if issubclass(found, Enum | nn.Module) or is_own(found.__module__):
            return found
        is_data = found.__new__ is object.__new__ or issubclass(found, CONTAINERS)
        if is_data and walking.is_plain_class(cast(Any, found)) and "__call__" not in dir(found):
            return found
        if issubclass(found, tuple) and hasattr(found, "_fields"):
            return found
    raise LookupError(name)
