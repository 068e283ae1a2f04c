"""Writes the shards with torch's distributed checkpoint. utils/shard_files.py reads them."""

import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from ...engine.task import Task
from ...utils import activity, distributed, dtensors, files
from ...utils.errors import first_line
from ...utils.objects import storable
from ...utils.run_folder import SHARDS
from ...utils.shard_files import TAG, size_and_checksum
from ...utils.trees import tree_map

FILE_BYTES = 64 * 2**20  # torch holds a copy of each file in memory while it writes it


def write(checkpoints: Path, content: dict[str, Any], task: Task) -> dict[str, Any]:
    """Every rank calls this. Writes the sharded tensors, and returns what is left for the `.pt`."""
    if not dtensors.in_module(task):
        return content
    tensors: dict[str, Any] = {}

    def take_out(path: str, value: Any) -> Any:
        if not _is_in_shards(value):
            return dtensors.whole(value)
        tensors[path] = value
        return {TAG: path, "shape": list(value.shape), "dtype": value.dtype}

    rest = tree_map(take_out, storable.pack(content))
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
            self.written = {name: size_and_checksum(self.folder / name) for name in sorted(names)}
            for folder in (self.folder, self.folder.parent):
                files.flush_folder(folder)
        return results
