"""A quick start and a sure end, for the processes that are ours alone."""

import gc
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from ...utils.logging.console import flush_streams

TIDY_SECONDS = 2.0


@contextmanager
def heavy_import(module: str = "torch") -> Iterator[None]:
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


def tidy_up() -> None:
    """Removes temporary folders, such as W&B's, as Python's own exit would."""
    finalizers = threading.Thread(target=getattr(weakref.finalize, "_exitfunc", int), daemon=True)
    finalizers.start()
    finalizers.join(TIDY_SECONDS)
    flush_streams()


def exit_at_once(status: int) -> NoReturn:
    """Python's own exit may wait for a dead peer or a silent server."""
    try:
        tidy_up()
    finally:
        os._exit(status)
