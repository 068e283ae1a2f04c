"""Finds the random generators that a dataset, a transform or a `collate` has of its own."""

import inspect
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import Dataset

from ..utils import seeding
from ..utils.objects import contents, walking
from ..utils.project import is_own

LONG = 1000  # items. A longer container holds samples, and is not searched

# By id: a generator's state before any sample was read, and itself, so that its id stays.
_first_states: dict[int, tuple[str, Any]] = {}


class OwnGenerators:
    def __init__(self, *holders: Any) -> None:
        self.holders = {str(number): each for number, each in enumerate(holders)}
        self.found: dict[str, Any] = {}  # by path
        self.seed_names: dict[str, str] = {}  # by path

    def note_first_states(self) -> None:
        self.search()
        for generator in self.found.values():
            _first_states.setdefault(id(generator), (contents.digest(generator), generator))

    def search(self) -> bool:
        """Returns whether there are new ones. Some are made only when the first sample is read."""
        before = set(map(id, self.found.values()))
        self.found = {
            path: value
            for path, value, _ in walking.walk(self.holders, _parts_and_code)
            if isinstance(value, seeding.GENERATORS) and contents.has_content(value)
        }
        # Two that began alike must draw alike, as they may crop an image and its mask.
        first_with_state: dict[str, str] = {}
        for path, generator in self.found.items():
            state = _first_states.get(id(generator), [path])[0]
            self.seed_names[path] = first_with_state.setdefault(state, path)
        return not before.issuperset(map(id, self.found.values()))

    def seed(self, *parts: int | str) -> None:
        for path, generator in self.found.items():
            seeding.reseed(generator, seeding.derive(*parts, self.seed_names[path]))


def parts_without_samples(value: Any) -> walking.Parts | None:
    if isinstance(value, walking.CONTAINERS) and len(value) > LONG:
        first = next(iter(value.values() if isinstance(value, dict) else value))
        if not (callable(first) or isinstance(first, (Dataset, *seeding.GENERATORS))):
            return None
    found = walking.parts(value)
    if found is None and hasattr(type(value), "__getitems__"):  # a table that closes its file
        return getattr(value, "__dict__", None)
    return found


def _parts_and_code(value: Any) -> walking.Parts | None:
    """A function may have a generator too: as a default, in its closure, or as a global."""
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"self": value.__self__, "func": value.__func__}
    if isinstance(value, staticmethod | classmethod):
        return {"func": value.__func__}
    if isinstance(value, type) and is_own(value.__module__):
        return dict(vars(value))
    if not inspect.isfunction(value):
        return parts_without_samples(value)
    names = walking.names_in(value.__code__) if is_own(value.__module__ or "") else set()
    mentioned = {name: value.__globals__.get(name) for name in sorted(names)}
    defaults = value.__defaults__, value.__kwdefaults__
    return mentioned | {"defaults": defaults, "closure": _filled(value.__closure__ or ())}


def _filled(cells: Iterable[Any]) -> list[Any]:
    values = []
    for cell in cells:
        with suppress(ValueError):  # the variable has no value yet
            values.append(cell.cell_contents)
    return values
