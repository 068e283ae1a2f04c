"""One checkpoint on disk: torch's zip format, with a checksum of the whole file as its comment.

A file of format 2 lists shards that lie beside it: see shard_files.py.
"""

import os
import pickle
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config as serialization

from . import files
from .errors import Refused
from .objects import storable
from .run_folder import FORMAT, OWN_SHARDS, SHARDED_FORMAT, SHARDS, check_format

_MARK = b"crc32:"
_SEAL_BYTES = len(_MARK) + 8
_CHUNK = 16 * 2**20


class Damaged(Refused):
    """The file is cut short or altered, or a shard of it is."""

    reason = "cut short or altered"


def write(path: Path, checkpoint: dict[str, Any]) -> None:
    """Returns once the file is on the disk."""
    content = packed(checkpoint)
    with writing(path) as writer:
        try:
            serialize(content, writer)
        except RuntimeError as error:  # torch hides a full disk behind an error of its own
            raise writer.error or error from None


def packed(checkpoint: dict[str, Any]) -> dict[str, Any]:
    version = SHARDED_FORMAT if SHARDS in checkpoint else FORMAT
    return storable.pack({"format": version, **checkpoint})


def serialize(content: dict[str, Any], writer: Any) -> None:
    # Our checksum covers the headers too and runs beside the write, so torch's is left out.
    options = {"save.compute_crc32": False}
    options["save.use_pinned_memory_for_d2h"] = torch.cuda.is_initialized()
    with serialization.patch(options):  # type: ignore[attr-defined]
        torch.save(content, writer)


@contextmanager
def writing(path: Path) -> Iterator["_Writer"]:
    """Takes the bytes that `serialize` gives. Then it seals the file, and puts it on the disk."""
    with path.open("wb") as file, ThreadPoolExecutor(2) as helpers:
        writer = _Writer(file, helpers)
        yield writer
        writer.seal()


class _Writer:
    """Checksums and flushes in the background while torch writes."""

    def __init__(self, file: BinaryIO, helpers: ThreadPoolExecutor) -> None:
        self.file, self.helpers = file, helpers
        self.checksum = 0
        self.error: OSError | None = None
        self.flushing: Future | None = None
        self.unflushed = 0

    def write(self, data: memoryview) -> int:
        try:
            if len(data) < 2**18:
                self.checksum = zlib.crc32(data, self.checksum)
                return self.file.write(data)
            for start in range(0, len(data), _CHUNK):
                self._write_large(data[start : start + _CHUNK])
            return len(data)
        except OSError as error:
            self.error = self.error or error
            raise

    def _write_large(self, data: memoryview) -> None:
        checksum = self.helpers.submit(zlib.crc32, data, self.checksum)
        try:
            self.unflushed += self.file.write(data)
        finally:
            self.checksum = checksum.result()  # `data` is torch's memory, lent for this call
        if self.unflushed >= _CHUNK and (self.flushing is None or self.flushing.done()):
            self._finish_flushing()
            self.flushing, self.unflushed = self.helpers.submit(os.fsync, self.file.fileno()), 0

    def _finish_flushing(self) -> None:
        if self.flushing is not None:
            self.flushing.result()

    def flush(self) -> None:
        pass

    def seal(self) -> None:
        self.file.seek(-2, os.SEEK_END)  # a zip file ends with the length of its comment
        self.file.write(_SEAL_BYTES.to_bytes(2, "little") + _seal(self.checksum))
        self.file.flush()
        self._finish_flushing()
        os.fsync(self.file.fileno())


def _seal(checksum: int) -> bytes:
    return _MARK + b"%08x" % checksum


def seal_of(path: Path) -> bytes:
    """The file's last bytes, which tell it from every other checkpoint."""
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _SEAL_BYTES))
        return file.read()


def is_whole(path: Path) -> bool:
    seal = seal_of(path)
    if not seal.startswith(_MARK):  # saved again by plain torch.save, or cut short
        try:
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError):
            return False
    checksum, left = 0, path.stat().st_size - _SEAL_BYTES - 2
    with path.open("rb") as file:
        while left > 0 and (chunk := file.read(min(left, _CHUNK))):
            checksum, left = zlib.crc32(chunk, checksum), left - len(chunk)
        comment_length = int.from_bytes(file.read(2), "little")
    return comment_length == _SEAL_BYTES and seal == _seal(zlib.crc32(b"\0\0", checksum))


def read(path: Path, *, verify: bool = True) -> dict[str, Any]:
    """Opens a checkpoint without running any pickled code."""
    if verify and not is_whole(path):
        raise Damaged(f"{path} is not a whole checkpoint: it is cut short, altered or no zip file.")
    checkpoint = _load(path)
    if SHARDS in checkpoint:
        from . import shard_files  # a slow import

        folder = _shard_folder(path, checkpoint)
        if verify and (reason := shard_files.damage(folder, checkpoint[SHARDS]["files"])):
            error = Damaged(
                f"{path} is not a whole checkpoint: {reason}. It needs the folder {SHARDS}/ that "
                "was written beside it."
            )
            error.reason = reason
            raise error
        checkpoint = shard_files.put_back(folder, checkpoint)
    return _later_entries() | storable.unpack(checkpoint)


def _later_entries() -> dict[str, Any]:
    """What an older checkpoint lacks, with the values that it had in effect."""
    return {
        "permanent": [],
        "own_steps": [],
        "callback_metrics": {},
        "skipped": {"steps": [], "samples": []},
        "buffers": [],
        "training_weights": {},
        "by_hand": {"frozen": [], "modes": {}},
    }


def shards_of(path: Path) -> list[Path]:
    """The other files that this checkpoint consists of. They share one folder."""
    if not (path.resolve().parent / SHARDS).is_dir():
        return []
    checkpoint = _load(path)
    names = checkpoint[SHARDS]["files"] if SHARDS in checkpoint else ()
    return [_shard_folder(path, checkpoint) / name for name in names]


def has_its_shards(path: Path) -> bool:
    files.refresh(path.parent / SHARDS)
    shards = shards_of(path)
    return not shards or set(shards) <= set(shards[0].parent.iterdir())


def remove_unlisted_shards(folder: Path, known: dict[tuple[str, bytes], set[str]]) -> None:
    """The user's own copies of a checkpoint keep its shards too, and so do damaged files.

    `known` has the folders that each file lists, by its name and seal. So each is read only once.
    """
    if not (folder / SHARDS).is_dir():
        return
    with suppress(OSError):  # if a file cannot be read just now, all shards stay
        listed: set[str] = set()
        for path in filter(Path.is_file, folder.iterdir()):
            key = path.name, seal_of(path)
            with suppress(Refused):  # no checkpoint
                if key not in known:
                    known[key] = {shard.parent.name for shard in shards_of(path)}
                listed |= known[key]
        for shards in (folder / SHARDS).iterdir():
            if shards.name not in listed and OWN_SHARDS.fullmatch(shards.name):
                shutil.rmtree(shards)


def link(source: Path, name: Path) -> None:
    """Gives a checkpoint a second name. In another folder, its shards get one too."""
    home = source.resolve().parent
    for shard in shards_of(source) if home != name.parent.resolve() else ():
        target = name.parent / shard.relative_to(home)
        target.parent.mkdir(parents=True, exist_ok=True)
        files.link(shard, target)
    files.link(source, name)


def _shard_folder(path: Path, checkpoint: dict[str, Any]) -> Path:
    return path.resolve().parent / SHARDS / Path(checkpoint[SHARDS]["folder"]).name


def _load(path: Path) -> dict[str, Any]:
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError):
        raise Refused(
            f"{path} holds more than tensors and plain values, so it was not loaded."
        ) from None
    if not isinstance(checkpoint, dict) or "format" not in checkpoint:
        raise Refused(f"{path} is not a checkpoint of this project: it has no format version.")
    check_format(checkpoint["format"], path, newest=SHARDED_FORMAT)
    return checkpoint
