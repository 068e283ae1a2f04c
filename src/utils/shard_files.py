"""The shards of an FSDP checkpoint. torch's distributed checkpoint writes them, as safetensors.

Each save has a folder of its own, `shards/STEP-ID/`, in which all ranks write side by side. The
`.pt` file comes last. It holds all that is not sharded, and each shard file's size and checksum.
So a checkpoint exists only once its shards are whole, and all its names can share them.
"""

import functools
import math
import uuid
import warnings
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from . import activity, distributed, dtensors, files, storable, torch_private
from .deferred import Deferred
from .errors import Refused, first_line
from .run_folder import SHARDS

TAG = "__shards__"  # marks the place of a sharded tensor in the `.pt` file
FILE_BYTES = 64 * 2**20  # torch holds a copy of each file in memory while it writes it


def write(checkpoints: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Every rank calls this. Writes the sharded tensors, and returns what is left for the `.pt`."""
    tensors: dict[str, Any] = {}

    def take_out(path: str, value: Any) -> Any:
        if not _is_in_shards(value):
            return dtensors.whole(value)
        tensors[path] = value
        return {TAG: path, "shape": list(value.shape), "dtype": value.dtype}

    rest = torch_private.tree_map_by_path(take_out, storable.pack(content))
    own = f"{SHARDS}/{content['step']:08d}-{uuid.uuid4().hex[:8]}", _tied(tensors)
    name, tied = distributed.all_gather_object(own)[0]
    tensors = {path: tensor for path, tensor in tensors.items() if path not in tied}

    writer = _Writer(checkpoints / name, _file_numbers(tensors))
    try:
        dcp.save(tensors, storage_writer=writer, process_group=distributed.groups.control)
    except dcp.CheckpointException as error:  # every rank gets it
        cause = next(iter(error.failures.values()))[0]
        raise OSError(0, getattr(cause, "strerror", None) or first_line(cause)) from None
    written = distributed.all_gather_object(writer.written)
    listed = {file: entry for each in written for file, entry in each.items()}
    return rest | {SHARDS: {"folder": name, "files": listed, "tied": tied}}


def _is_in_shards(value: Any) -> bool:
    placements = value.placements if dtensors.is_dtensor(value) else ()
    return any(p.is_shard() for p in placements) and not any(p.is_partial() for p in placements)


def _tied(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each tensor that is listed again: its first name. Only rank 0 has no empty shards."""
    first: dict[tuple, str] = {}
    firsts = {
        path: first.setdefault((dtensors.local(tensor).data_ptr(), tensor.shape), path)
        for path, tensor in tensors.items()
    }
    return {path: name for path, name in firsts.items() if path != name}


def _file_numbers(tensors: Mapping[str, Any]) -> dict[str, int]:
    numbers, done = {}, 0
    for path, tensor in tensors.items():
        numbers[path] = 1 + done // FILE_BYTES
        done += tensor.numel() * tensor.element_size() // tensor.device_mesh.size(-1)
    return numbers


class _Writer(dcp.HuggingFaceStorageWriter):
    """Unlike torch's default writer, its base class pickles nothing."""

    def __init__(self, folder: Path, file_numbers: dict[str, int]) -> None:
        super().__init__(str(folder), file_numbers, save_distributed=True)
        self.folder = folder
        self.written: dict[str, list[int]] = {}

    def write_data(self, plan: Any, planner: Any) -> Any:
        with activity.slow("saving a checkpoint"):
            results = super().write_data(plan, planner)  # torch forces each file onto the disk
            names = {result.storage_data.relative_path for result in results.wait()}
            self.written = {name: _size_and_checksum(self.folder / name) for name in sorted(names)}
            for folder in (self.folder, self.folder.parent):
                files.flush_folder(folder)
        return results


def _size_and_checksum(path: Path) -> list[int]:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            checksum = zlib.crc32(chunk, checksum)
        return [file.tell(), checksum]


def damage(folder: Path, listed: Mapping[str, list[int]]) -> str | None:
    """What is wrong with the first shard that is not as it was written."""

    def of_one(name: str) -> str | None:
        try:
            is_whole = _size_and_checksum(folder / name) == listed[name]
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

    def fill(value: Any) -> Any:
        if not is_place(value):
            return value
        tensor = _Stored.shaped(value["shape"], value["dtype"], torch.device("cpu"))
        tensor.reader, tensor.key = reader, tied.get(value[TAG], value[TAG])
        return tensor

    return torch_private.tree_map(fill, checkpoint, is_leaf=is_place)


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
