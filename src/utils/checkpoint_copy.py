"""A checkpoint's bytes in the host's memory, so that training can go on while they are written."""

from collections import deque
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import checkpoint_file, host
from .trees import leaves

LEAST_BYTES = 16 * 2**20  # a smaller file is written in no time
MOST_OF_FREE_MEMORY = 0.5


class Copy:
    def __init__(self) -> None:
        self.chunks: deque[np.ndarray] = deque()
        self.is_dropped = False

    def write(self, data: memoryview) -> int:
        """torch.save calls this. NumPy asks for huge pages, which are quicker to fill."""
        self.chunks.append(np.frombuffer(data, np.uint8).copy())
        return len(data)

    def flush(self) -> None:
        pass

    def to_file(self, path: Path) -> None:
        """Frees the memory as it goes."""
        with checkpoint_file.writing(path) as writer:
            while self.chunks:
                if self.is_dropped:
                    raise InterruptedError
                writer.write(self.chunks.popleft().data)


def copy_if_useful(checkpoint: dict[str, Any]) -> Copy | None:
    """None if the checkpoint is small, or if the host has no room for it."""
    size = sum(map(_bytes_in, leaves(checkpoint).values()))
    if size < LEAST_BYTES or size > MOST_OF_FREE_MEMORY * host.free_memory():
        return None
    copy = Copy()
    try:
        checkpoint_file.serialize(checkpoint_file.packed(checkpoint), copy)
    except (MemoryError, RuntimeError):  # as under `ulimit -v`. torch may hide the first
        return None
    return copy


def _bytes_in(value: Any) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.untyped_storage().nbytes()  # a view is saved with all that it is cut from
    return value.nbytes if isinstance(value, np.ndarray) else 0
