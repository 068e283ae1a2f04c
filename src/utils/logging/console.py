"""Lines for the user. They also go to the run's log, once there is one."""

import sys
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..secrets import redact

WAITING_LINES = 10_000


@dataclass
class _Console:
    rank: int = 0
    muted: bool = False  # on every rank but the first
    log: Path | None = None
    waiting: deque[str] = field(default_factory=lambda: deque(maxlen=WAITING_LINES))  # for `log`
    bar: Any = None  # the rich console that draws the progress bar, while there is one
    failure_shown: bool = False  # by this rank or another, so the command need not repeat it


# Global, like sys.stdout, so that any module can call `say`. A rank sets `rank` and `muted`, a run
# sets `log`, and the progress bar sets `bar`.
console = _Console()


def say(text: str) -> None:
    if not console.muted:
        _tell(text, sys.stdout, "")


def warn(text: str, *, any_rank: bool = False) -> None:
    if any_rank or not console.muted:
        _tell(text, sys.stderr, "\033[1;33m")


def complain(text: str) -> None:
    """Shows an error, from any rank."""
    _tell(text, sys.stderr, "\033[31m")


@contextmanager
def muted() -> Iterator[None]:
    """For work that is done a second time, and has had its say."""
    before, console.muted = console.muted, True
    try:
        yield
    finally:
        console.muted = before


def _tell(text: str, stream: Any, colour: str) -> None:
    show(redact(text), terminal(stream), colour)
    write_to_log(text)


def terminal(stream: Any) -> Any:
    """The stream itself, without the copy to the log that user_output.py puts in front of it."""
    return getattr(stream, "without_log", stream)


def show(text: str, stream: Any, colour: str = "") -> None:
    with suppress(OSError, UnicodeError):  # no trouble with the terminal may cost the run
        if console.bar is not None:
            console.bar.out(text, style="bold yellow" if colour else None, highlight=False)
        else:
            shown = f"{colour}{text}\033[0m" if colour and stream.isatty() else text
            stream.write(f"{shown}\n")
            stream.flush()


def open_log(path: Path) -> None:
    console.log = path
    while console.waiting:
        write_to_log(console.waiting.popleft())


def write_to_log(text: str, *, wait_for_log: bool = False) -> None:
    if console.log is None:
        if wait_for_log:
            console.waiting.append(text)
        return
    origin = f"[rank {console.rank}] " if console.rank else ""
    with suppress(OSError), console.log.open("a", encoding="utf-8", errors="replace") as log:
        log.write(f"{origin}{redact(text)}\n")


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
