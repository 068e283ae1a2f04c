"""A table as text, CSV, Markdown or LaTeX. Whatever users have named things, it stays text."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ....utils import files
from ....utils.errors import Refused
from ....utils.logging.console import aligned
from .significance import CONFIDENCE
from .table import Row, Table

SUFFIXES = (".csv", ".md", ".tex")
CSV_COLUMNS = ("metric", "n", "mean", "std", "difference", "low", "high", "p")
SMALLEST_P = 0.001
_IN_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': r"\texttt{\char34}",
    # These would join with a neighbour, or be read as a part of the line break before them.
    **{character: f"{{{character}}}" for character in "-[*`'"},
}


@dataclass(frozen=True)
class Style:
    text: Callable[[str], str]
    numbers: Callable[[str], str] = str


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def _markdown(text: str) -> str:
    return re.sub(r"([\\`*_{}\[\]<>|~&$#!])", r"\\\1", _one_line(text))


def _latex(text: str) -> str:
    return "".join(_IN_LATEX.get(character, character) for character in _one_line(text))


PLAIN, MARKDOWN = Style(_one_line), Style(_markdown)
LATEX = Style(_latex, lambda cell: cell and "$" + cell.replace("±", r"\pm") + "$")


def as_text(table: Table) -> str:
    return "\n".join([aligned(_cells(table, PLAIN)), "", *table.method])


def check_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise Refused(f"--table {path}: the name must end in {' or '.join(SUFFIXES)}.")


def write(table: Table, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".csv":
        columns = [*table.rows[0].setting.labels, *CSV_COLUMNS]
        files.write_csv(path, columns, map(_exact, table.rows))
    else:
        files.write_text(
            path, (_as_latex if path.suffix.lower() == ".tex" else _as_markdown)(table)
        )


def _exact(row: Row) -> list:
    gap = row.difference
    against = [gap.mean, gap.low, gap.high, gap.p] if gap else [None] * 4
    labels = map(_number_or_text, row.setting.labels.values())
    return [*labels, row.metric, len(row.values), row.mean, row.std, *against]


def _number_or_text(label: str) -> float | str:
    """As text, a negative number would pass for a formula."""
    if re.fullmatch(r"-\d+", label):
        return int(label)
    return (
        float(label)
        if re.fullmatch(r"-\d[\d.]*(e[-+]\d+)?", label) and label.count(".") < 2
        else label
    )


def _as_markdown(table: Table) -> str:
    header, *body = _cells(table, MARKDOWN)
    sides = ["---" if side == "l" else "--:" for side in _sides(table, len(header))]
    lines = [f"| {' | '.join(cells)} |" for cells in (header, sides, *body)]
    notes = [_markdown(re.sub(r"\n +", "; ", note).replace(":;", ":")) for note in table.doubts]
    caption = _markdown(" ".join(table.method))
    return "\n".join([*lines, "", caption, *(f"\n{note}" for note in notes), ""])


def _as_latex(table: Table) -> str:
    header, *body = _cells(table, LATEX)
    notes = (line for note in (*table.method, *table.doubts) for line in note.splitlines())
    return "\n".join(
        [
            r"% Needs \usepackage{booktabs}",
            *(f"% {_one_line(line).replace('^^', '^ ^')}" for line in notes),  # ^^M ends a line
            rf"\begin{{tabular}}{{{_sides(table, len(header))}}}",
            r"\toprule",
            " & ".join(header) + r" \\",
            r"\midrule",
            *(" & ".join(cells) + r" \\" for cells in body),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def _metrics(table: Table) -> list[str]:
    return list(dict.fromkeys(row.metric for row in table.rows))


def _sides(table: Table, columns: int) -> str:
    texts = len(table.rows[0].setting.labels) + (len(_metrics(table)) > 1)
    return "l" * texts + "r" * (columns - texts)


def _cells(table: Table, style: Style) -> list[list[str]]:
    metrics = _metrics(table)
    has_baseline, several = any(row.is_baseline for row in table.rows), len(metrics) > 1
    header = [
        *table.rows[0].setting.labels,
        *(["metric", "n", "mean"] if several else ["n", *metrics]),
    ]
    header += ["difference", f"{CONFIDENCE:.0%} interval", "p"] * has_baseline
    cells = [list(map(style.text, header))]
    decimals = {m: _decimals([row for row in table.rows if row.metric == m]) for m in metrics}
    for row in table.rows:
        texts = [*row.setting.labels.values(), *[row.metric] * several]
        numbers = _numbers(row, decimals[row.metric])[: 5 if has_baseline else 2]
        cells.append([*map(style.text, texts), *map(style.numbers, numbers)])
        if row.is_baseline:
            cells[-1][-3] = "baseline"
    return cells


def _numbers(row: Row, decimals: int) -> list[str]:
    score = "" if row.mean is None else f"{row.mean:.{decimals}f}"
    score += "" if row.std is None else f" ± {row.std:.{decimals}f}"
    gap, against = row.difference, ["", "", ""]
    if gap is not None:
        against[0] = f"{gap.mean:+.{decimals}f}"
    if gap is not None and gap.p is not None:
        against[1] = f"[{gap.low:+.{decimals}f}, {gap.high:+.{decimals}f}]"
        against[2] = f"{gap.p:.3f}" if gap.p >= SMALLEST_P else f"< {SMALLEST_P}"
    return [str(len(row.values)), score, *against]


def _decimals(rows: Sequence[Row]) -> int:
    """Two digits of the usual spread, or else four of the mean. Any more would be noise."""
    spreads = sorted(row.std for row in rows if row.std)
    size = spreads[len(spreads) // 2] if spreads else max(abs(r.mean or 0) for r in rows) / 100
    return min(max(1 - math.floor(math.log10(size)), 0), 12) if size else 2
