"""Reads JSONL, JSON, CSV and Parquet files, and says where each row stands."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ..utils.errors import Refused
from . import spreadsheets

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")
_SPACE = re.compile(r"\s*")

Cells = Iterator[tuple[str, dict[str, Any]]]  # where each row is, and its values by column


def read(path: Path, is_header: Callable[[list[str]], object]) -> Cells:
    """`is_header` finds the header of a CSV file."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Refused(f"{path} must be a .jsonl, .json, .csv or .parquet file.")
    if suffix in (".csv", ".tsv"):
        sheet = spreadsheets.Spreadsheet(path, is_header, holds_texts=True)
        rows = sheet.rows()
        return ((where, dict(zip(sheet.header, row, strict=True))) for where, row in rows)
    return _from_parquet(path) if suffix == ".parquet" else _from_json(path)


def too_deep(where: str) -> Refused:
    return Refused(f"{where} is nested too deeply. Mend or delete that row.")


def _from_json(path: Path) -> Cells:
    """Either a list of rows, or a row on each line."""
    with path.open("rb") as file:
        is_list = re.match(rb"(\xef\xbb\xbf)?\s*\[", file.read(4096))
    if is_list:
        try:
            yield from _from_json_list(path, path.read_text("utf-8-sig"))
        except UnicodeError:
            raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        return
    for number, line in enumerate(spreadsheets.lines(path), 1):
        if line.strip():
            where = f"{path.name}, line {number}"
            yield where, _row_in(line, where)


def _row_in(line: str, where: str) -> dict[str, Any]:
    cells, end = _object_at(line, _after_space(line, 0), where)
    if line[end:].strip():
        raise _no_object(where, "more follows it")
    return cells


def _from_json_list(path: Path, text: str) -> Cells:
    place, counted, line, row = _after_space(text, text.index("[") + 1), 0, 1, 0
    while not text.startswith("]", place):
        line, counted, row = line + text.count("\n", counted, place), place, row + 1
        where = f"{path.name}, row {row} at line {line}"
        cells, place = _object_at(text, place, where)
        if place - counted > spreadsheets.LARGEST_ROW:
            raise spreadsheets.too_large(where)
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
    return cells, end


def _no_object(where: str, cause: str) -> Refused:
    return Refused(
        f"{where} is no JSON object ({cause}). The file must be one list of rows, or hold a whole "
        'row on each line, such as {"prompt": "...", "completion": "..."}.'
    )


def parquet_file(path: Path) -> Any:
    import pyarrow.parquet

    try:
        return pyarrow.parquet.ParquetFile(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise Refused(f"{path} cannot be read as Parquet: {error}") from None


def _from_parquet(path: Path) -> Cells:
    batches = parquet_file(path).iter_batches(1024)
    rows = (batch.slice(n, 1) for batch in batches for n in range(len(batch)))
    for number, row in enumerate(rows, 1):
        where = f"{path.name}, row {number}"
        if row.nbytes > spreadsheets.LARGEST_ROW:
            raise spreadsheets.too_large(where)
        yield where, {k: _without_nulls(v) for k, v in row.to_pylist()[0].items()}


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others, such as another tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
