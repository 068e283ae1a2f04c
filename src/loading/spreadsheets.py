"""Reads a CSV file as people save it: with any separator, a title above it, and empty rows."""

import csv
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path

from ..utils.errors import Refused

HEADER_ROWS = 30  # a title and notes may stand above the header
LARGEST_ROW = 2**23  # characters: some two million tokens


def lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(partial(file.readline, LARGEST_ROW + 1), ""), 1):
                if len(line) > LARGEST_ROW:
                    raise too_large(f"{path.name}, line {number}")
                yield line
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}.") from None


class Spreadsheet:
    def __init__(
        self, path: Path, is_header: Callable[[list[str]], object], *, holds_texts: bool
    ) -> None:
        """The header is the first line that `is_header` accepts, or else a wide one at the top.

        If the table `holds_texts`, a stray quote is an error, and a space at a cell's start counts,
        unless the header has one after each separator.
        """
        csv.field_size_limit(LARGEST_ROW)
        self.path, self.holds_texts = path, holds_texts
        read = partial(csv.reader, skipinitialspace=not holds_texts)
        tried = [
            (number, delimiter, next(read([line], delimiter=delimiter), []))
            for number, line in enumerate(islice(lines(path), HEADER_ROWS), 1)
            for delimiter in ",;\t|"
        ]
        widest = max(tried[:12], key=lambda each: len(each[2]), default=(0, ",", []))
        accepted = (each for each in tried if is_header(each[2]))
        self.header_line, self.delimiter, self.header = next(accepted, widest)

    def rows(self) -> Iterator[tuple[str, list[str]]]:
        """Where each row is, and a cell for each column."""
        width, holds_texts = len(self.header), self.holds_texts
        is_spaced = width > 1 and all(name.startswith(" ") for name in self.header[1:])
        reader = csv.reader(
            islice(lines(self.path), self.header_line, None),
            delimiter=self.delimiter,
            strict=holds_texts,
            skipinitialspace=is_spaced or not holds_texts,
        )
        where = f"{self.path.name}, line {self.header_line + 1}"
        try:
            for row in reader:
                if "".join(row[width:]).strip():
                    if "\n" in "".join(row) and not holds_texts:
                        raise unclosed_quote(where)
                    raise Refused(
                        f"{where} has more cells than the header. Quote cells that hold "
                        f"{self.delimiter!r}."
                    )
                if "".join(row).strip() and _plain(row) != _plain(self.header):
                    yield where, (row + [""] * width)[:width]
                where = f"{self.path.name}, line {self.header_line + reader.line_num + 1}"
        except csv.Error as error:
            raise (too_large if "field limit" in str(error) else unclosed_quote)(where) from None


def _plain(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def too_large(where: str) -> Refused:
    return Refused(f"{where} has over {LARGEST_ROW:,} characters. Shorten or delete that row.")


def unclosed_quote(where: str) -> Refused:
    return Refused(
        f"{where} opens a quote that it does not close, so the next rows would be lost. Delete the "
        'quote, or close it. Inside a quoted cell, write " as "".'
    )
