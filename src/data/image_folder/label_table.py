"""Reads a table of image files and labels, as spreadsheets save it."""

import re
import unicodedata
from collections import defaultdict
from pathlib import Path, PurePosixPath

from ...loading import context
from ...loading.split_names import split_of
from ...loading.spreadsheets import Spreadsheet, unclosed_quote
from ...utils.errors import Refused
from ...utils.logging.console import warn
from .listing import Entry, images_under

COLUMNS = {  # in order of preference
    "path": (
        "path", "filepath", "imagepath", "filename", "file", "imagename", "image", "imageid", "id",
    ),
    "label": ("label", "class", "classname", "category", "target"),
    "split": ("split", "subset", "set"),
}  # fmt: skip
# Such as #N/A and #DIV/0!, in any language; a column that was too narrow; LibreOffice's.
ERROR_VALUE = re.compile(r"#(N/[ADB]|NV|\S+[!?]|#{2,})|Err:\d+", re.IGNORECASE)
NO_VALUE = {"NA", "N/A", "n/a", "NaN", "nan", "None", "none", "NULL", "null"}


def from_table(root: Path, table: Path) -> list[Entry]:
    """The table's rows, in its order."""
    sheet = Spreadsheet(
        table, lambda names: {"path", "label"} <= _columns(table, names).keys(), holds_texts=False
    )
    columns = _columns(table, sheet.header)
    if not {"path", "label"} <= columns.keys():
        raise Refused(f"{table} needs a header row with the columns `path` and `label`.")
    images = images_under(root)
    files = _by_any_name(root, list(images))
    is_strict = not context.current().of_first_release
    entries: dict[str, Entry] = {}
    for where, row in sheet.rows():
        # A quoted cell may hold line breaks, but no rows.
        for line in sheet.delimiter.join(row).splitlines()[1:] if is_strict else ():
            cell = "".join(line.split(sheet.delimiter)[columns["path"] :][:1])
            if _key(cell.strip().strip('"'), root) in files:
                raise unclosed_quote(where)
        cells = {name: row[place].strip() for name, place in columns.items()}
        matches = files.get(_key(cells["path"], root), [])
        matches = [path for path in matches if path == cells["path"]] or matches
        matches = list(dict.fromkeys(images[path] for path in matches))
        matches = matches or _through_a_link(root, cells["path"], files, images)
        if len(matches) != 1:
            either = " or ".join(matches[:2])
            problem = f"could be {either}" if matches else f"is no image in {root}"
            raise Refused(f"{where}: {cells['path']!r} {problem}. Correct or delete that row.")
        split = split_of(cells.get("split", ""))
        if "split" in cells and split is None:
            raise Refused(f"{where}: the split is {cells['split']!r}. Write train, val or test.")
        label = cells.get("label") or None
        if label and is_strict and ERROR_VALUE.fullmatch(label):
            if split != "test":
                raise Refused(
                    f"{where}: the label is {label}, a spreadsheet's error value. "
                    "Correct or delete that row."
                )
            label = None
        entry = Entry(matches[0], label, split)
        if entries.setdefault(entry.path, entry) != entry:
            raise Refused(f"{where}: {entry.path} is listed above with another label or split.")
    if not entries:
        raise Refused(f"{table} has a header but no rows.")
    for label in sorted({entry.label or "" for entry in entries.values()} & NO_VALUE):
        warn(f"{label} in {table} is taken as a class. If it means no label, delete those rows.")
    return list(entries.values())


def _through_a_link(
    root: Path, name: str, files: dict[str, list[str]], images: dict[str, str]
) -> list[str]:
    """A row may name a file by way of a second link to its folder, which was not listed."""
    named = files.get(_key(PurePosixPath(name).name, root), []) if (root / name).is_file() else []
    return [images[path] for path in named if (root / path).samefile(root / name)][:1]


def _columns(table: Path, header: list[str]) -> dict[str, int]:
    """The places of those of `COLUMNS` that it has."""
    names, columns = [re.sub(r"[\W_]", "", cell).lower() for cell in header], {}
    for column, aliases in COLUMNS.items():
        if alias := next((alias for alias in aliases if alias in names), None):
            if names.count(alias) > 1:
                raise Refused(f"{table} has two columns named {alias}. Rename one.")
            columns[column] = names.index(alias)
    return columns


def _by_any_name(root: Path, paths: list[str]) -> dict[str, list[str]]:
    """Tables name a file by its path or by its name alone, often without the extension."""
    files: dict[str, list[str]] = defaultdict(list)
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
