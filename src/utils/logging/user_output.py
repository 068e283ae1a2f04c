"""Brings what the user's code prints or logs to the terminal and to the run's log.txt."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TextIO

from ..secrets import redact
from .console import console, show, write_to_log

FORMAT = "%(levelname)s %(name)s: %(message)s"
CHATTY = ("httpx", "httpx2", "matplotlib")  # they would log each request, and each search for fonts


class Tee:
    """Stands in for sys.stdout or sys.stderr, and copies each whole line to the log."""

    def __init__(self, stream: TextIO) -> None:
        self.without_log = stream
        self.unshown = self.unfinished = ""  # what has yet to go to the terminal, and to the log

    def __getattr__(self, name: str) -> Any:
        return getattr(self.without_log, name)

    def write(self, text: str) -> int:
        *lines, unfinished = (self.unfinished + text).split("\n")
        # A progress bar redraws its line after each \r. Only its last form is worth keeping.
        self.unfinished = unfinished[unfinished.rfind("\r", 0, -1) + 1 :]
        if console.bar is None:
            # `print` writes piece by piece, and the pieces of several ranks would mix.
            self.unshown += text
            if "\n" in text or "\r" in text:
                self.flush()
        for line in lines:
            line = line.rstrip("\r").rpartition("\r")[2]
            if console.bar is not None:  # the line goes above our own bar
                show(redact(line), self.without_log)
            write_to_log(line, wait_for_log=True)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        text, self.unshown = self.unshown, ""
        with suppress(OSError, UnicodeError):  # no trouble with the terminal may cost the run
            self.without_log.write(redact(text))
            self.without_log.flush()


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:  # as in any handler, a mistake in a message is no reason to stop
            return self.handleError(record)
        if not _shown_by_another_handler(record):
            print(text, file=sys.stderr)


def _shown_by_another_handler(record: logging.LogRecord) -> bool:
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger is not None:
        for handler in logger.handlers:
            if isinstance(getattr(handler, "stream", None), Tee):
                return True
        logger = logger.parent
    return False


@contextmanager
def captured() -> Iterator[None]:
    """Afterwards, the streams and `logging` are as they were, which matters in a notebook."""
    root = logging.getLogger()
    named = [each for each in root.manager.loggerDict.values() if isinstance(each, logging.Logger)]
    with ExitStack() as undo:
        for name in ("stdout", "stderr"):
            tee = Tee(getattr(sys, name))
            setattr(sys, name, tee)
            undo.callback(setattr, sys, name, tee.without_log)
            undo.callback(tee.flush)
            # Handlers that were made before, as by `basicConfig`, hold on to the old stream.
            for handler in (handler for logger in (root, *named) for handler in logger.handlers):
                old = vars(handler).get("stream")
                if old is tee.without_log or old is getattr(sys, f"__{name}__"):
                    vars(handler)["stream"] = tee
                    undo.callback(vars(handler).update, stream=old)

        has_own_set_up = any(isinstance(getattr(h, "stream", None), Tee) for h in root.handlers)
        if root.level == logging.WARNING and not has_own_set_up:
            root.setLevel(logging.INFO)  # as under Hydra
            undo.callback(root.setLevel, logging.WARNING)
            for library in map(logging.getLogger, CHATTY):
                undo.callback(library.setLevel, library.level)
                library.setLevel(library.level or logging.WARNING)
        ours = _Handler()
        ours.setFormatter(logging.Formatter(FORMAT))
        if root.handlers:
            root.addHandler(ours)
            undo.callback(root.removeHandler, ours)
        else:  # with a handler on the root, a task's own `basicConfig` would do nothing
            undo.callback(setattr, logging, "lastResort", logging.lastResort)
            logging.lastResort = ours
        undo.callback(console.waiting.clear)
        yield
