"""Ends a rank without Python's own exit, which may wait for a dead peer or a silent server."""

import os
import threading
import weakref
from typing import NoReturn

from ...utils.logging.console import flush_streams

TIDY_SECONDS = 2.0


def tidy_up() -> None:
    """Removes temporary folders, such as W&B's, as Python's own exit would."""
    finalizers = threading.Thread(target=getattr(weakref.finalize, "_exitfunc", int), daemon=True)
    finalizers.start()
    finalizers.join(TIDY_SECONDS)
    flush_streams()


def at_once(status: int) -> NoReturn:
    try:
        tidy_up()
    finally:
        os._exit(status)
