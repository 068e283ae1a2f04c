"""A progress bar that goes away when it is closed. Without a terminal, it shows nothing."""

import sys
from contextlib import suppress

from .console import console, terminal


class ProgressBar:
    def __init__(self, done: int, total: int) -> None:
        self.is_visible = sys.stdout.isatty()
        if not self.is_visible:
            return
        from rich.console import Console
        from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

        self.bar = Progress(
            BarColumn(20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            console=Console(file=terminal(sys.stdout)),
            auto_refresh=False,  # a thread would compete with the loop, and workers fork from here
            transient=True,
            redirect_stdout=False,  # user_output.py does that
            redirect_stderr=False,
        )
        self.task = self.bar.add_task("", total=total, completed=done)
        self.bar.start()
        self.bar.console.show_cursor()  # a killed run could not bring it back
        console.bar = self.bar.console

    def show(self, done: int, status: str) -> None:
        if self.is_visible:
            with suppress(OSError):  # the terminal may have been closed
                self.bar.update(self.task, completed=done, description=status, refresh=True)

    def close(self) -> None:
        if self.is_visible:
            console.bar = None
            with suppress(OSError):
                self.bar.stop()
