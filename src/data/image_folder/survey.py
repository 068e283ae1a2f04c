"""Reads every image once: its digest, whether it can be decoded, and its range of values.

The answers are cached, so later runs read only the files whose size or time has changed.
"""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO
from pathlib import Path

import numpy as np

from ...loading.probes import digest
from ...utils import files
from ...utils.errors import Refused, first_few
from ...utils.project import cache_folder
from . import decoding

FACTS = np.dtype(
    [
        ("stamp", "i8"),  # of the name, the size and the time
        ("size", "i8"),
        ("digest", "i8"),
        ("depth", "U8"),  # as `decoding.inspect` gives it, or UNREADABLE
        ("low", "f8"),
        ("high", "f8"),
    ]
)
UNREADABLE = "bad"


def survey(root: Path, paths: Sequence[str], allowed_unreadable: int) -> np.ndarray:
    """A row of `FACTS` for each path."""
    cache = cache_folder("images")
    # A copy of the folder has the same names, and its files need not be decoded again.
    tables = [cache / f"{_name(key)}.npy" for key in (str(root), sorted(paths))]
    stamps = [_stamp(f"{root}/{path}", path) for path in paths]
    known = _cached(tables[:1])
    if not all(stamp in known for stamp, _ in stamps):
        with files.one_at_a_time(cache):  # another rank may be at it
            known = _cached(tables[::-1])
            todo = [(path, *s) for path, s in zip(paths, stamps, strict=True) if s[0] not in known]
            by_digest = {row[2]: row[3:] for row in known.values()}
            with ThreadPoolExecutor() as pool:
                for row in pool.map(lambda each: _read(root, by_digest, *each), todo):
                    known[row[0]] = row
            if todo:
                _store(tables, np.array([known[stamp] for stamp, _ in stamps], FACTS))
    facts = np.array([known[stamp] for stamp, _ in stamps], FACTS)

    unreadable = np.flatnonzero(facts["depth"] == UNREADABLE).tolist()
    bad = [_described(root / paths[position]) for position in unreadable]
    if len(bad) > allowed_unreadable:
        raise Refused(
            "These images cannot be read. Replace or delete them, or set "
            f"data.skip_unreadable={len(bad)}:{first_few(bad)}"
        )
    return facts


def _name(key: object) -> str:
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:24]


def _stamp(path: str, name: str) -> tuple[int, int]:
    try:
        status = os.stat(path)  # noqa: PTH116  (pathlib would take three times as long)
    except OSError:
        return digest(ascii(name).encode()), 0
    return digest(ascii((name, status.st_size, status.st_mtime_ns)).encode()), status.st_size


def _read(root: Path, by_digest: dict[int, tuple], path: str, stamp: int, size: int) -> tuple:
    try:
        content = (root / path).read_bytes()
    except OSError:
        return stamp, size, 0, UNREADABLE, 0, 0
    found = digest(content)
    if found not in by_digest:
        try:
            return stamp, size, found, *decoding.inspect(BytesIO(content))
        except decoding.UNREADABLE:
            return stamp, size, found, UNREADABLE, 0, 0
    return stamp, size, found, *by_digest[found]


def _cached(tables: Sequence[Path]) -> dict[int, tuple]:
    known: dict[int, tuple] = {}
    for table in tables:
        with suppress(OSError, ValueError, EOFError, TypeError):  # absent, or cut short
            # A file that could not be opened may have been given other permissions since.
            known |= {row[0]: row for row in np.load(table).astype(FACTS).tolist() if row[2]}
    return known


def _store(tables: Sequence[Path], facts: np.ndarray) -> None:
    with suppress(OSError):  # a cache that is full or read-only costs only time
        with files.replacing(tables[0]) as temporary, temporary.open("wb") as file:
            np.save(file, facts)
        files.link(tables[0], tables[1])


def _described(path: Path) -> str:
    if path.is_symlink() and not path.exists():
        return f"{path}, a link to {path.readlink()}, which does not exist"
    return str(path)
