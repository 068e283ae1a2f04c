"""A quicker first import of torch, for the processes that are ours alone."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def heavy(module: str = "torch") -> Iterator[None]:
    """Goes around code that may import `module` for the first time.

    The garbage collector would search its many objects again and again, and free none. So it
    rests inside, and ignores all that exists afterwards. That would be wrong in a notebook.
    """
    if module in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
