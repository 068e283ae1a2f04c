"""Lines for the user. They also go to the run's log, once there is one."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..secrets import redact


@dataclass
class _Console:
    muted: bool = False  # on every rank but the first
    log: Path | None = None
    bar: Any = None  # the rich console that draws the progress bar, while there is one
    failure_shown: bool = False  # by this rank or another, so the command need not repeat it


# Global, like sys.stdout, so that any module can call `say`. A rank sets `muted`, a run sets `log`,
# and the progress bar sets `bar`.
console = _Console()


def say(text: str) -> None:
    if not console.muted:
        _show(text, sys.stdout, "")


def warn(text: str, *, any_rank: bool = False) -> None:
    if any_rank or not console.muted:
        _show(text, sys.stderr, "\033[1;33m")


def complain(text: str) -> None:
    """Shows an error, from any rank."""
    _show(text, sys.stderr, "\033[31m")


def _show(text: str, stream: Any, colour: str) -> None:
    text = redact(text)
    with suppress(OSError, UnicodeError):  # no trouble with the terminal may cost the run
        if console.bar is not None:
            console.bar.out(text, style="bold yellow" if colour else None, highlight=False)
        else:
            shown = f"{colour}{text}\033[0m" if colour and stream.isatty() else text
            stream.write(f"{shown}\n")
            stream.flush()
    if console.log is not None:
        with suppress(OSError), console.log.open("a", encoding="utf-8", errors="replace") as log:
            log.write(f"{text}\n")


def flush_streams() -> None:
    """For a task's own prints, before an exit that skips Python's tidying up."""
    with suppress(OSError):
        sys.stdout.flush()
        sys.stderr.flush()


def short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    """A table as text, with the first row as the header."""
    header, *body = ([str(cell) for cell in row] for row in rows)
    widths = [max(map(len, column)) for column in zip(header, *body, strict=True)]
    lines = [header, ["-" * width for width in widths], *body]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def number(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:.0f}" if float(value).is_integer() and abs(value) > 1 else f"{value:.4g}"
