"""Lets a data source look at its samples before training, without leaving a trace.

Many datasets open their file at the first read, so that each loader worker opens its own. If this
process had made that read, all workers would inherit one file offset, and read wrong samples.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch.utils.data import Dataset

from ...engine.data import Plan
from .loading import LoadError, load

T = TypeVar("T")

_NO_WORKERS = Plan(seed=0, batch_size=1, eval_batch_size=1)
_plan: ContextVar[Plan] = ContextVar("plan", default=_NO_WORKERS)


@contextmanager
def planned(plan: Plan) -> Iterator[None]:
    """Goes around the building of the data, which may be the user's code and gets no `Plan`."""
    token = _plan.set(plan)
    try:
        yield
    finally:
        _plan.reset(token)


def allowed_unreadable() -> int:
    return _plan.get().skip_unreadable


def peek(look: Callable[[], T]) -> T:
    """Calls `look` where samples will be read: in a worker, if the run has any."""
    if _plan.get().num_workers == 0:
        return look()
    (found,) = load(_Call(look), [0], _plan.get(), workers=1)
    return found


class _Call(Dataset):
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __getitem__(self, _: int) -> Any:
        try:
            return self.function()
        except Exception as error:
            return LoadError(error, "Reading a first sample")
