import csv
from pathlib import Path

from instep.loading.spreadsheets import Spreadsheet


def test_a_quoted_title_after_a_space_shifts_no_column():
    Path("a.csv").write_text('path, "size (w, h)", label, source\n0.png, "8, 8", dog, web\n')
    sheet = Spreadsheet(Path("a.csv"), lambda names: "label" in names, holds_texts=False)
    ((_, row),) = sheet.rows()
    assert row[sheet.header.index("label")] == "dog"


def test_a_long_cell_may_stand_in_the_first_row():
    csv.field_size_limit(131_072)  # as in a new process
    Path("a.csv").write_text(f"prompt,completion\n{'x' * 200_000},y\n")
    sheet = Spreadsheet(Path("a.csv"), lambda names: "prompt" in names, holds_texts=True)
    assert [list(map(len, row)) for _, row in sheet.rows()] == [[200_000, 1]]
