"""Reads the shards of a checkpoint of format 2. They are safetensors files.

Each save has a folder of its own, `shards/STEP-ID/`, in which all ranks write side by side. The
`.pt` file comes last. It holds all that is not sharded, and each shard file's size and checksum.
So a checkpoint exists only once its shards are whole, and all its names can share them.
"""

import functools
import math
import warnings
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from .deferred import Deferred
from .errors import Refused
from .run_folder import SHARDS
from .trees import tree_map

TAG = "__shards__"  # marks the place of a sharded tensor in the `.pt` file


def size_and_checksum(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
        return [file.tell(), checksum]


def damage(folder: Path, listed: Mapping[str, list[int]]) -> str | None:
    """What is wrong with the first shard that is not as it was written."""

    def of_one(name: str) -> str | None:
        try:
            is_whole = size_and_checksum(folder / name) == listed[name]
        except FileNotFoundError:
            return f"its shard {folder / name} is missing"
        return None if is_whole else f"its shard {folder / name} is cut short or altered"

    with ThreadPoolExecutor(8) as pool:
        return next(filter(None, pool.map(of_one, listed)), None)


def put_back(folder: Path, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Fills the places of the sharded tensors. Each is read only when it is used."""
    reader, tied = _Reader(str(folder)), checkpoint[SHARDS]["tied"]

    def is_place(value: Any) -> bool:
        return type(value) is dict and TAG in value

    def fill(_: str, value: Any) -> Any:
        if not is_place(value):
            return value
        tensor = _Stored.shaped(value["shape"], value["dtype"], torch.device("cpu"))
        tensor.reader, tensor.key = reader, tied.get(value[TAG], value[TAG])
        return tensor

    return tree_map(fill, checkpoint, is_place)


class _Reader(dcp.HuggingFaceStorageReader):
    @functools.cached_property
    def contents(self) -> Any:
        return super().read_metadata()

    def read_metadata(self) -> Any:
        return self.contents  # once, since it opens every file


class _Stored(Deferred):
    reader: _Reader
    key: str

    def fetch(self, operation: str) -> Tensor:
        return self.read_into(torch.empty(self.shape, dtype=self.dtype))

    def read_into(self, target: Tensor) -> Tensor:
        """For a DTensor, it reads only this rank's part."""
        try:
            # torch would leave the part of a missing file as it is, in silence.
            chunks = self.reader.contents.state_dict_metadata[self.key].chunks
            if sum(math.prod(chunk.sizes) for chunk in chunks) == self.numel():
                with warnings.catch_warnings(action="ignore"):  # that it runs in one process
                    dcp.load({self.key: target}, storage_reader=self.reader, no_dist=True)
                return target
        except (KeyError, OSError, dcp.CheckpointException):
            pass
        raise Refused(
            f"{self.key} cannot be read from {self.reader.path}. If a live run has just replaced "
            "that checkpoint, try again."
        )
