"""One progress bar on a terminal; plain lines anywhere else."""

import sys
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import timedelta
from typing import Any

from ..metric_names import is_validation, split_of
from .console import console, number, say, terminal
from .logger import BuiltInLogger, Numbers

LINE_SECONDS = 5  # between plain lines, so that a fast run does not flood its log


class Terminal(BuiltInLogger):
    def __init__(self, step: int, total: int, batch_size: int) -> None:
        self.total, self.batch_size = total, batch_size
        self.recent = deque([(time.monotonic(), step)], maxlen=20)
        self.losses = ""
        self.last_line = -float("inf")
        self.bar = self._start_bar(step) if sys.stdout.isatty() else None

    def _start_bar(self, step: int) -> Any:
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
        )
        # No refresh thread: it would compete with the loop, and loader workers fork from here.
        bar = Progress(
            *columns,
            console=Console(file=terminal(sys.stdout)),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,  # user_output.py does that
            redirect_stderr=False,
        )
        bar.add_task("", total=self.total, completed=step)
        bar.start()
        bar.console.show_cursor()  # a killed run could not bring it back
        console.bar = bar.console
        return bar

    def log_numbers(self, step: int, values: Numbers) -> None:
        losses = {k: v for k, v in values.items() if k.startswith("train/") and k.endswith("loss")}
        self.losses = _listed(losses).replace("train/", "") or self.losses
        if splits := dict.fromkeys(split_of(name) for name in values if is_validation(name)):
            start = f"step {step}/{self.total}  {self.losses}"
            for split in splits:  # a line for each validation set
                scores = {k: v for k, v in values.items() if split_of(k) == split}
                del scores[f"{split}/samples"]
                say(f"{start}  {_listed(scores)}")
                start = " " * len(start)
        elif self.bar is None and time.monotonic() - self.last_line >= LINE_SECONDS:
            self.last_line = time.monotonic()
            say(f"step {step}/{self.total}  {self._status(step)}")

    def progress(self, step: int) -> None:
        if time.monotonic() - self.recent[-1][0] < 0.25:
            return
        self.recent.append((time.monotonic(), step))
        if self.bar is not None:
            status = self._status(step)
            self.bar.update(self.bar.task_ids[0], completed=step, description=status)
            with suppress(OSError):  # the terminal may have been closed
                self.bar.refresh()

    def _status(self, step: int) -> str:
        then, step_then = self.recent[0]
        speed = max(step - step_then, 1) / (time.monotonic() - then)
        left = timedelta(seconds=round((self.total - step) / speed))
        return f"{self.losses}  {speed * self.batch_size:,.0f} samples/s  {left} left".strip()

    def close(self, summary: Mapping[str, Any]) -> None:
        if self.bar is not None:
            console.bar = None
            with suppress(OSError):
                self.bar.stop()


def _listed(values: Numbers) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())
