"""Slow work on data files is done once, for all ranks and all later starts."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from ..utils import files
from ..utils.project import cache_folder


def cached(kind: str, paths: Sequence[Path], settings: Any, make: Callable[[], Any]) -> Any:
    """What `make` works out from these files and settings: tensors and plain values."""
    name = hashlib.sha256(ascii([[path.resolve() for path in paths], settings]).encode())
    folder = cache_folder(f"{kind}/{name.hexdigest()[:24]}")
    # A copy may keep a file's mtime, but no edit keeps its ctime.
    stamps = [[s.st_size, s.st_mtime_ns, s.st_ctime_ns] for s in map(Path.stat, paths)]
    with files.one_at_a_time(folder):
        with suppress(Exception):  # it is not there yet, or damaged
            stored = torch.load(folder / "made.pt", mmap=True, weights_only=True)
            if stored["stamps"] == stamps:
                return stored["made"]
        made = make()
        # With a full or read-only cache, each start does the work.
        with suppress(OSError, RuntimeError), files.replacing(folder / "made.pt") as temporary:
            torch.save({"stamps": stamps, "made": made}, temporary)
            files.flush(temporary)
    return made
