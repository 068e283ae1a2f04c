"""Turns Ctrl-C, SIGTERM, SIGUSR1 and a closed terminal into a flag that the loop reads."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
ECHO_SECONDS = 0.05  # wrappers such as `timeout` deliver one signal twice
TIDY_SECONDS = 3.0  # after a second Ctrl-C, in which a third does not break the tidying up


@dataclass
class StopRequest:
    number: int = 0  # the signal, or 0
    deferred: bool = False  # there is work to save, so a signal only raises the flag
    ctrl_c_at: float | None = None


stop = StopRequest()


def _on_signal(number: int, _frame: object) -> None:
    now = time.monotonic()
    insisting = stop.ctrl_c_at is not None and now - stop.ctrl_c_at > ECHO_SECONDS
    if number == signal.SIGINT and stop.ctrl_c_at is None:
        stop.ctrl_c_at = now
    first = not stop.number
    stop.number = stop.number or number
    if insisting:
        stop.ctrl_c_at = now + TIDY_SECONDS
    if insisting or (first and not stop.deferred):
        raise Interrupted(stop.number)


def handled() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []  # Python lets only its main thread handle signals
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]


@contextmanager
def listening() -> Iterator[None]:
    """Inside, a stop signal raises `Interrupted`, unless it is deferred."""
    stop.number, stop.deferred, stop.ctrl_c_at = 0, False, None
    before = {number: signal.signal(number, _on_signal) for number in handled()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


def defer() -> None:
    """From here on a signal waits for the caller. A second Ctrl-C still ends at once."""
    stop.deferred = True


def stop_deferring() -> None:
    stop.deferred = False
    if stop.number:
        raise Interrupted(stop.number)


@contextmanager
def blocked() -> Iterator[None]:
    """Processes started inside never see a stop signal: only their parent ends them."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def exit_with_parent(parent: int, *, whole_group: bool = False) -> None:
    """Ends this process once `parent` is gone, even if it was killed without warning."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os.kill(0 if whole_group else os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
