"""Reads prompts and answers from JSONL, CSV or Parquet, and names a bad row by its line."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from ...utils.errors import Refused

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")
ROLES = ("system", "user", "assistant", "tool")
HEADER_ROWS = 30  # a title and notes may stand above a table's header

Cells = Iterator[tuple[str, dict[str, Any]]]  # where each row is, and its values by column


@dataclass(frozen=True)
class Row:
    """A prompt with its completion, or else a chat."""

    where: str
    prompt: str = ""
    completion: str = ""
    messages: list[dict[str, Any]] | None = None


def read(path: Path) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise Refused(f"{path} must be a .jsonl, .csv or .parquet file.")
    reader = {".csv": _from_table, ".tsv": _from_table, ".parquet": _from_parquet}
    try:
        for where, cells in reader.get(suffix, _from_json_lines)(path):
            yield _row(f"{path.name}, {where}", cells)
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def _row(where: str, cells: dict[str, Any]) -> Row:
    values = {_plain(name): value for name, value in cells.items()}
    if not _has_columns(values):
        raise _missing_columns(where, cells)
    if len(values) < len(cells):
        _check_no_twins(where, cells)
    if values.get("messages") or "completion" not in values or "prompt" not in values:
        return Row(where, messages=_chat(where, values["messages"]))
    prompt, completion = (_text(where, key, values[key]) for key in ("prompt", "completion"))
    if not completion.strip():
        raise Refused(f"{where} has an empty completion. Fill it in, or delete the row.")
    return Row(where, prompt, completion)


def _plain(name: str) -> str:
    return name.strip().lower()


def _has_columns(names: Iterable[str]) -> bool:
    found = set(names)
    return "messages" in found or {"prompt", "completion"} <= found


def _check_no_twins(where: str, names: Iterable[str]) -> None:
    found = list(map(_plain, names))
    if twins := [name for name in ("prompt", "completion", "messages") if found.count(name) > 1]:
        raise Refused(f"{where} has two columns named {twins[0]}. Rename one.")


def _missing_columns(where: str, names: Iterable[str]) -> Refused:
    return Refused(
        f"{where} has the columns {', '.join(names) or '(none)'}. It needs prompt and completion, "
        "or messages. Rename its columns."
    )


def _text(where: str, column: str, value: Any) -> str:
    if isinstance(value, bool | int | float) and value == value:  # an answer may be a number
        return json.dumps(value)
    if not isinstance(value, str):
        raise Refused(f"{where}: {column} must be text, not {json.dumps(value, default=str)[:60]}.")
    if re.search("[\ud800-\udfff]", value):
        raise Refused(f"{where}: {column} holds half of an emoji. Mend it, or delete the row.")
    return value


def _chat(where: str, messages: Any) -> list[dict[str, Any]]:
    try:
        turns = json.loads(messages) if isinstance(messages, str) else messages  # as in a CSV file
        chat = [
            {key: value for key, value in turn.items() if value is not None}
            | {"role": _plain(turn["role"]), "content": _text(where, "content", turn["content"])}
            for turn in turns
        ]
    except (ValueError, TypeError, KeyError, AttributeError):
        form = '[{"role": "user", "content": "..."}, ...]'
        raise Refused(f"{where}: messages must be a list such as {form}.") from None
    if unknown := {turn["role"] for turn in chat} - set(ROLES):
        raise Refused(f"{where} has the role {min(unknown)!r}. Write one of {', '.join(ROLES)}.")
    while chat and chat[-1]["role"] != "assistant":  # nothing is learnt from these
        chat.pop()
    if len(chat) < 2 or not chat[-1]["content"].strip():
        raise Refused(f"{where} has no answer by the assistant. Add one, or delete the row.")
    return chat


def _from_json_lines(path: Path) -> Cells:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            try:
                cells = json.loads(line) if line.strip() else None
            except ValueError as error:
                cells = getattr(error, "msg", error)
            if isinstance(cells, dict):
                yield f"line {number}", cells
            elif line.strip():
                cause = f" ({cells})" if isinstance(cells, str) else ""
                raise Refused(
                    f"{path.name}, line {number} is no JSON object{cause}. Each line must hold "
                    'one whole row, such as {"prompt": "...", "completion": "..."}.'
                )


def _from_table(path: Path) -> Cells:
    csv.field_size_limit(sys.maxsize)
    with path.open(encoding="utf-8-sig") as file:
        skipped, delimiter, header = _find_header(path, list(islice(file, HEADER_ROWS)))
        file.seek(0)
        # A space that begins a cell is text, unless the header has one after each separator.
        spaced = all(name.startswith(" ") for name in header[1:]) and len(header) > 1
        lines = islice(file, skipped, None)
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
        where = f"line {skipped + 1}"
        try:
            for row in reader:
                if "".join(row[len(header) :]).strip():
                    raise Refused(
                        f"{path.name}, {where} has more cells than the header. Quote cells that "
                        f"hold {delimiter!r}."
                    )
                if "".join(row).strip() and list(map(_plain, row)) != list(map(_plain, header)):
                    yield where, dict(zip(header, row + [""] * len(header), strict=False))
                where = f"line {skipped + reader.line_num + 1}"
        except csv.Error:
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
        if _has_columns(map(_plain, header)):
            _check_no_twins(path.name, header)
            return number, delimiter, header
    widest = max((header for *_, header in tried[:12]), key=len, default=[])
    raise _missing_columns(path.name, widest)


def _from_parquet(path: Path) -> Cells:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches(1024)
        rows = (row for batch in batches for row in batch.to_pylist())
        for number, cells in enumerate(rows, 1):
            yield f"row {number}", cells
    except pyarrow.ArrowException as error:
        raise Refused(f"{path} cannot be read as Parquet: {error}") from None
