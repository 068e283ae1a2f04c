"""What the terminal shows of a sweep.

One trial at a time has the terminal to itself. Several share a live table, and get a line each.
"""

import json
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from ...utils.logging.console import aligned, complain, console, number, say, warn
from ...utils.run_folder import RunFolder
from .nodes import Seat
from .trials import Trial
from .worker import STDERR

REFRESH_SECONDS = 0.5
TAIL_BYTES = 2**16  # of a file, to find its last lines in
MOST_WARNINGS = 10  # lines of each trial


class Board:
    def __init__(self, is_shared: bool) -> None:
        self.is_shared = is_shared
        self.foreseen = 0  # by a search, which brings only a few trials at a time
        self.brought = self.started = self.ended = self.failed = 0
        self._warnings: set[str] = set()
        self._live: Any = None
        self._shown_at = 0.0

    @property
    def total(self) -> int:
        return max(self.foreseen, self.brought)

    def starting(self, trial: Trial) -> None:
        self.started += 1
        if not self.is_shared:
            say(f"\n=== Trial {self.started}/{self.total}: {trial.name}")

    def show(self, running: Sequence[tuple[Trial, Seat]]) -> None:
        is_due = time.monotonic() - self._shown_at > REFRESH_SECONDS
        if not (self.is_shared and is_due and running and sys.stdout.isatty()):
            return
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        self._shown_at = time.monotonic()
        if self._live is None:
            apart: Any = {"redirect_stdout": False, "redirect_stderr": False}
            self._live = Live(console=Console(), auto_refresh=False, transient=True, **apart)
            self._live.start()
            self._live.console.show_cursor()  # a killed command could not bring it back
            console.bar = self._live.console
        monitor = running[0][0].config["checkpoint"]["monitor"]
        rows = [["step", "train/loss", monitor, "on", "trial"]]
        rows += [_row(trial, seat, monitor) for trial, seat in running]
        counts = f"{self.ended} ended, {self.failed} of them failed; {len(running)} running"
        text = f"\n{counts}; {self.total - self.started} waiting\n{aligned(rows)}"
        with suppress(OSError):  # the terminal may have been closed
            self._live.update(Text(text, no_wrap=True, overflow="ellipsis"), refresh=True)

    def report(self, trial: Trial, outcome: str) -> None:
        self.ended, self.failed = self.ended + 1, self.failed + bool(trial.error)
        if self.is_shared:
            self._show_new_warnings(trial)
            say(f"{self.ended:{len(str(self.total))}}/{self.total}  {trial.name}: {outcome}")
        if trial.error:
            complain(f"Error: {trial.error}")

    def _show_new_warnings(self, trial: Trial) -> None:
        """Most trials warn of the same things, so each is shown once."""
        lines = [line.replace(trial.name, "*") for line in _tail(trial.folder, STDERR)]
        new = [line for line in lines if line.strip() and line not in self._warnings]
        self._warnings.update(new)
        for line in new[:MOST_WARNINGS]:
            warn(line)
        if new[MOST_WARNINGS:]:
            warn(f"The rest is in {trial.name}/{STDERR}")

    def close(self) -> None:
        if self._live is not None:
            console.bar = None
            with suppress(OSError):
                self._live.stop()
            self._live = None


def _row(trial: Trial, seat: Seat, monitor: str) -> list[str]:
    latest: dict[str, Any] = {"step": 0}
    for line in _tail(trial.folder, trial.folder.metrics.name):
        with suppress(ValueError, TypeError):  # the first line may be cut, and so may the last
            latest |= json.loads(line)
    total = trial.folder.read_summary().get("total_steps", "?")
    values = [number(latest[name]) if name in latest else "" for name in ("train/loss", monitor)]
    device = f"GPU {','.join(map(str, seat.gpus))}" if seat.gpus else "CPU"
    where = f"{seat.node.name or ''} {device}".strip()
    return [f"{latest['step']}/{total}", *values, where, trial.name]


def _tail(folder: RunFolder, name: str) -> list[str]:
    path = folder.path / name
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - TAIL_BYTES))
        return file.read().decode(errors="replace").splitlines()
    return []
