"""Reads a table of image files and labels, as spreadsheets save it."""

import csv
import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from ...utils.errors import Refused
from .listing import SPLITS, Entry, images_under

COLUMNS = {  # in order of preference
    "path": (
        "path", "filepath", "imagepath", "filename", "file", "imagename", "image", "imageid", "id",
    ),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set"),
}  # fmt: skip
HEADER_ROWS = 30  # a title and notes may stand above the header


def from_table(root: Path, table: Path) -> list[Entry]:
    """The table's rows, in its order."""
    try:
        lines = table.read_text("utf-8-sig").splitlines(keepends=True)
    except OSError as error:
        raise Refused(f"data.labels {table} cannot be read: {error.strerror}.") from None
    except UnicodeError:
        raise Refused(f"{table} is not UTF-8 text. Save it as CSV UTF-8.") from None
    delimiter, first, columns = _find_header(table, lines)
    files = _by_any_name(root)
    entries: dict[str, Entry] = {}
    reader = csv.reader(lines[first:], delimiter=delimiter, skipinitialspace=True)
    header = next(reader)
    for row in reader:
        if not "".join(row).strip() or row == header:
            continue
        where = f"{table}, line {first + reader.line_num}"
        if "".join(row[len(header) :]).strip():
            raise Refused(
                f"{where} has more cells than the header. Quote cells that hold {delimiter!r}."
            )
        cells = {name: "".join(row[place : place + 1]).strip() for name, place in columns.items()}
        matches = files.get(_key(cells["path"], root), [])
        matches = [path for path in matches if path == cells["path"]] or matches
        if len(matches) != 1:
            either = " or ".join(matches[:2])
            problem = f"could be {either}" if matches else f"is no image in {root}"
            raise Refused(f"{where}: {cells['path']!r} {problem}. Correct or delete that row.")
        if "split" in cells and cells["split"].lower() not in SPLITS:
            raise Refused(f"{where}: the split is {cells['split']!r}. Write train, val or test.")
        split = SPLITS.get(cells.get("split", "").lower())
        entry = Entry(matches[0], cells.get("label") or None, split)
        if entries.setdefault(entry.path, entry) != entry:
            raise Refused(f"{where}: {entry.path} is listed above with another label or split.")
    if not entries:
        raise Refused(f"{table} has a header but no rows.")
    return list(entries.values())


def _find_header(table: Path, lines: list[str]) -> tuple[str, int, dict[str, int]]:
    for number, line in enumerate(lines[:HEADER_ROWS]):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
            columns = {}
            for column, aliases in COLUMNS.items():
                if alias := next((alias for alias in aliases if alias in names), None):
                    if names.count(alias) > 1:
                        raise Refused(f"{table} has two columns named {alias}. Rename one.")
                    columns[column] = names.index(alias)
            if "path" in columns and "label" in columns:
                return delimiter, number, columns
    raise Refused(f"{table} needs a header row with the columns `path` and `label`.")


def _by_any_name(root: Path) -> dict[str, list[str]]:
    """Tables name a file by its path or by its name alone, often without the extension."""
    files: dict[str, list[str]] = defaultdict(list)
    paths = images_under(root)
    for path in paths:
        files[_key(path, root)].append(path)
    exact = set(files)
    for path in paths:
        pure = PurePosixPath(path)
        aliases = {_key(name, root) for name in (pure.name, pure.stem, str(pure.with_suffix("")))}
        for alias in aliases - exact:
            files[alias].append(path)
    return files


def _key(name: str, root: Path) -> str:
    name = name.replace("\\", "/").removeprefix(f"{root}/").removeprefix("./")
    return unicodedata.normalize("NFC", name).casefold()
