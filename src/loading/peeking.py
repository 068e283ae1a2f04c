"""Looks at samples before training, without leaving a trace.

Many datasets open their file at the first read, so that each loader worker opens its own. If this
process had made that read, all workers would inherit one file offset, and read wrong samples.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import Dataset

from ..engine.data import Plan
from .workers import LoadError, load

T = TypeVar("T")


def peek(look: Callable[[], T], plan: Plan) -> T:
    """Calls `look` where samples will be read: in a worker, if the run has any."""
    if plan.num_workers == 0:
        return look()
    (found,) = load(_Call(look), [0], plan, workers=1)
    return found


class _Call(Dataset):
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __getitem__(self, _: int) -> Any:
        try:
            return self.function()
        except Exception as error:
            return LoadError(error, "Looking at the samples")
