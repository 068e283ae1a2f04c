"""Writing files that are whole or absent, and spreadsheets in which text stays text."""

import csv
import io
import json
import math
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from . import secrets
from .trees import tree_map

TEMPORARY = re.compile(r"\.(.+)\.[0-9a-f]{8}\.tmp")  # what a kill inside `replacing` leaves
_FORMULA = re.compile(r"'*\s*[=+@-]")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which becomes `path` in one step if the block succeeds."""
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with replacing(path) as temporary:
        temporary.write_text(text, "utf-8", "backslashreplace", newline="")
        flush(temporary)


def read_json(path: Path) -> dict[str, Any]:
    """Nothing, if the file is missing, or a crash or a full disk has left it empty."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def flush(path: Path) -> None:
    """Forces a file onto the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def flush_folder(path: Path) -> None:
    """Forces a folder's entries onto the disk. Many shared file systems cannot, and need not."""
    with suppress(OSError):
        flush(path)


def refresh(folder: Path) -> None:
    """For up to a minute, NFS trusts what it remembers of the names in a folder. This ends that."""
    with suppress(OSError):
        next(folder.iterdir(), None)


def link(source: Path, name: Path) -> None:
    """Gives `source` a second name. File systems without hard links get a copy."""
    with replacing(name) as temporary:
        try:
            os.link(source, temporary)
        except OSError:
            shutil.copyfile(source, temporary)
            flush(temporary)


def make_folder(path: Path) -> Callable[[], None]:
    """Makes `path`. Returns a function that removes what was made, as far as it is empty."""
    new = [folder for folder in (path, *path.parents) if not folder.exists()]
    path.mkdir(parents=True, exist_ok=True)

    def undo() -> None:
        with suppress(OSError):
            for folder in new:
                folder.rmdir()

    return undo


@contextmanager
def one_at_a_time(folder: Path) -> Iterator[None]:
    """Makes processes take turns, so that the first does the work and the rest find it done."""
    with ExitStack() as stack:
        with suppress(OSError):  # without locks, or in a read-only folder, each does the work
            stack.enter_context(FileLock(folder / ".turn", fallback_to_soft=False))
        yield


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON, which has no NaN: what is not finite becomes null."""

    def finite(_: str, item: Any) -> Any:
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(tree_map(finite, value), indent=indent) + "\n"


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_as_text, columns))
    writer.writerows(map(_as_text, row) for row in rows)
    write_text(path, secrets.without_known(text.getvalue()))


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows that `write_csv` got, as text."""
    with path.open(encoding="utf-8", newline="") as file:
        columns, *rows = ([_as_given(cell) for cell in row] for row in csv.reader(file))
    return [dict(zip(columns, row, strict=True)) for row in rows]


def _as_text(cell: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running `=1+1`."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _as_given(cell: str) -> str:
    return cell.removeprefix("'") if _FORMULA.match(cell) else cell
