"""A checkpoint's bytes in the host's memory, so that training can go on while they are written."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import checkpoint_file, host
from .trees import leaves

LEAST_BYTES = 16 * 2**20  # a smaller file is written in no time
MOST_OF_FREE_MEMORY = 0.5
SPARE_BYTES = 64 * 2**20  # for all that is not a tensor. What stays empty takes no memory
CHUNK_BYTES = 16 * 2**20


class Copy:
    """It keeps its memory for the next save: to get new memory takes longer than the copying."""

    def __init__(self) -> None:
        self.memory: mmap.mmap | None = None  # unlike an array, a forked worker shares it
        self.is_dropped = False

    def take(self, checkpoint: dict[str, Any]) -> bool:
        """False if the checkpoint is small, or if the host has no room for it."""
        size = sum(map(_bytes_in, leaves(checkpoint).values()))
        memory, self.memory = self.memory, None
        held = memory.tell() if memory else 0
        if size < LEAST_BYTES or size > MOST_OF_FREE_MEMORY * (host.free_memory() + held):
            return False
        try:
            if memory is None or len(memory) < size + SPARE_BYTES // 2:
                memory = mmap.mmap(-1, size + SPARE_BYTES)
            memory.seek(0)
            checkpoint_file.serialize(checkpoint_file.packed(checkpoint), memory)
        except (OSError, ValueError, RuntimeError):  # as under `ulimit -v`, or if it overflows
            return False
        self.memory = memory
        return True

    def to_file(self, path: Path) -> None:
        assert self.memory is not None
        content = memoryview(self.memory)[: self.memory.tell()]
        with checkpoint_file.writing(path) as writer:
            for start in range(0, len(content), CHUNK_BYTES):
                if self.is_dropped:
                    raise InterruptedError
                writer.write(content[start : start + CHUNK_BYTES])


def _bytes_in(value: Any) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.untyped_storage().nbytes()  # a view is saved with all that it is cut from
    return value.nbytes if isinstance(value, np.ndarray) else 0
