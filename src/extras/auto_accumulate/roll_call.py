"""How all ranks learn that one of them has run out of memory, wherever in a pass they are.

Before each collective of a pass, and at its end, the ranks first answer one question: has anyone
run out? A rank that has run out goes straight to that question. So its answer meets the others'
next one, and no rank is left waiting in a collective.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ...utils import distributed
from ...utils.distributed import groups


class RanOut(Exception):
    """Every rank raises it."""


@contextmanager
def before_each_collective() -> Iterator[None]:
    groups.before_waiting = _ask
    try:
        yield
    except RuntimeError as error:
        # Only torch's own allocator for CUDA has a class for it.
        is_memory = isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)
        if is_memory and groups.before_waiting is _ask:  # or the last question is over
            _ask(has_run_out=True)
        raise
    finally:
        groups.before_waiting = None


def for_the_last_time() -> None:
    _ask()
    groups.before_waiting = None


def _ask(has_run_out: bool = False) -> None:
    groups.before_waiting = None  # the question is a collective itself
    if distributed.all_reduce_max([has_run_out])[0]:
        raise RanOut
    groups.before_waiting = _ask
