"""The first import of torch, for the processes that are ours alone."""

import gc
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")


def use_one_thread_for_slices(config: Mapping[str, Any]) -> None:
    """NumPy and its like count their threads when they are imported, and that changes last bits."""
    if config["trainer"].get("slices"):
        os.environ.update(ONE_THREAD)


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
