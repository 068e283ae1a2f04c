"""Reads JSONL, JSON, CSV and Parquet files, and says where each row stands."""

import csv
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

from ...utils.errors import Refused
from .layouts import check_no_twins, layouts_of, missing_columns, plain

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")
HEADER_ROWS = 30  # a title and notes may stand above a table's header
LARGEST_ROW = 2**23  # characters: some two million tokens
_SPACE = re.compile(r"\s*")

Cells = Iterator[tuple[str, dict[str, Any]]]  # where each row is, and its values by column


def read(path: Path) -> Cells:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Refused(f"{path} must be a .jsonl, .json, .csv or .parquet file.")
    reader = {".csv": _from_table, ".tsv": _from_table, ".parquet": _from_parquet}
    try:
        for where, cells in reader.get(suffix, _from_json)(path):
            yield f"{path.name}, {where}", cells
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def too_large(where: str) -> Refused:
    return Refused(f"{where} has over {LARGEST_ROW:,} characters. Shorten or delete that row.")


def too_deep(where: str) -> Refused:
    return Refused(f"{where} is nested too deeply. Mend or delete that row.")


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), 1):
        if len(line) > LARGEST_ROW:
            raise too_large(f"{Path(file.name).name}, line {number}")
        yield line


def _from_json(path: Path) -> Cells:
    """Either a list of rows, or a row on each line."""
    with path.open(encoding="utf-8-sig") as file:
        is_list = re.match(r"\s*\[", file.read(4096))
        file.seek(0)
        if is_list:
            yield from _from_json_list(path, file.read())
            return
        for number, line in enumerate(_lines(file), 1):
            if text := line.strip():
                cells, end = _object_at(text, 0, f"{path.name}, line {number}")
                if end < len(text):
                    raise _no_object(f"{path.name}, line {number}", "more follows it")
                yield f"line {number}", cells


def _from_json_list(path: Path, text: str) -> Cells:
    place, counted, line, row = _after_space(text, text.index("[") + 1), 0, 1, 0
    while not text.startswith("]", place):
        line, counted, row = line + text.count("\n", counted, place), place, row + 1
        where = f"row {row} at line {line}"
        cells, place = _object_at(text, place, f"{path.name}, {where}")
        yield where, cells
        place = _after_space(text, place)
        place = _after_space(text, place + text.startswith(",", place))
    if text[place + 1 :].strip():
        raise Refused(
            f"{path.name} goes on after its list. Make it one list, or a row on each line."
        )


def _after_space(text: str, place: int) -> int:
    return _SPACE.match(text, place).end()  # type: ignore[union-attr]


def _object_at(text: str, place: int, where: str) -> tuple[dict[str, Any], int]:
    """The row that begins there, and where it ends."""
    try:
        cells, end = json.JSONDecoder().raw_decode(text, place)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise _no_object(where, getattr(error, "msg", str(error))) from None
    if not isinstance(cells, dict):
        raise _no_object(where, "it does not begin with {")
    if end - place > LARGEST_ROW:
        raise too_large(where)
    return cells, end


def _no_object(where: str, cause: str) -> Refused:
    return Refused(
        f"{where} is no JSON object ({cause}). The file must be one list of rows, or hold a whole "
        'row on each line, such as {"prompt": "...", "completion": "..."}.'
    )


def _from_table(path: Path) -> Cells:
    csv.field_size_limit(LARGEST_ROW)
    with path.open(encoding="utf-8-sig") as file:
        skipped, delimiter, header = _find_header(path, list(islice(_lines(file), HEADER_ROWS)))
        file.seek(0)
        # A space that begins a cell is text, unless the header has one after each separator.
        spaced = all(name.startswith(" ") for name in header[1:]) and len(header) > 1
        lines = islice(_lines(file), skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        where = f"line {skipped + 1}"
        try:
            for row in reader:
                if "".join(row[len(header) :]).strip():
                    raise Refused(
                        f"{path.name}, {where} has more cells than the header. Quote cells that "
                        f"hold {delimiter!r}."
                    )
                if "".join(row).strip() and list(map(plain, row)) != list(map(plain, header)):
                    yield where, dict(zip(header, row + [""] * len(header), strict=False))
                where = f"line {skipped + reader.line_num + 1}"
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(f"{path.name}, {where}") from None
            raise Refused(
                f"{path.name}, {where} opens a quote that it does not close. Inside a quoted cell, "
                'write " as "".'
            ) from None


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """How many lines lead up to the rows, the separator, and the columns' names."""
    tried = [
        (number, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for number, line in enumerate(lines, 1)
        for delimiter in ",;\t|"
    ]
    for number, delimiter, header in tried:
        if layouts_of(map(plain, header)):
            check_no_twins(path.name, header)
            return number, delimiter, header
    widest = max((header for *_, header in tried[:12]), key=len, default=[])
    raise missing_columns(path.name, widest)


def _from_parquet(path: Path) -> Cells:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        rows = (batch.slice(n, 1) for batch in batches for n in range(len(batch)))
        for number, row in enumerate(rows, 1):
            if row.nbytes > LARGEST_ROW:
                raise too_large(f"{path.name}, row {number}")
            yield f"row {number}", {k: _without_nulls(v) for k, v in row.to_pylist()[0].items()}
    except (pyarrow.ArrowException, OSError) as error:
        raise Refused(f"{path} cannot be read as Parquet: {error}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, such as another tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
