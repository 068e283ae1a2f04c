"""What our data sources know of the run while they are built, beyond their own arguments.

A source of the user's may call ours, so this cannot travel as arguments.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from ..engine.data import Plan


@dataclass(frozen=True)
class Context:
    plan: Plan
    stored: Mapping[str, Any] | None = None  # a checkpoint's "data", when a run is opened again

    @property
    def of_first_release(self) -> bool:
        """Such a run has no record of its samples, so its files must be read as they were then."""
        return self.stored is not None and "samples" not in self.stored

    def is_older_than(self, fact: str) -> bool:
        """Whether this is a stored run of a release whose `info` did not have that fact yet."""
        return self.stored is not None and fact not in self.stored["info"]


_NO_RUN = Context(Plan(seed=0, batch_size=1, eval_batch_size=1))
_current: ContextVar[Context] = ContextVar("context", default=_NO_RUN)


def current() -> Context:
    return _current.get()


@contextmanager
def entered(context: Context) -> Iterator[None]:
    token = _current.set(context)
    try:
        yield
    finally:
        _current.reset(token)
