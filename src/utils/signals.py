"""Turns Ctrl-C, SIGTERM, SIGUSR1 and a closed terminal into a flag that the loop reads.

Inside `listening`, a signal only sets the flag, so that the loop can save first. Where there is
nothing to save, `interruptible` lets it raise at once. A second Ctrl-C always raises.
"""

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
    interruptible: bool = False
    ctrl_c_at: float | None = None


# Global, because a process has one set of signal handlers. The handler and the watchdog write it,
# and the loop reads it. `listening` resets it.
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
    if insisting or (first and stop.interruptible):
        raise Interrupted(stop.number)


def handled() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []  # Python lets only its main thread handle signals
    nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (nohup and number == signal.SIGHUP)]


@contextmanager
def listening() -> Iterator[None]:
    """Inside, a stop signal sets `stop.number`. The old handlers come back afterwards."""
    stop.number, stop.interruptible, stop.ctrl_c_at = 0, False, None
    before = {number: signal.signal(number, _on_signal) for number in handled()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)


@contextmanager
def interruptible() -> Iterator[None]:
    """Inside, a stop signal raises `Interrupted`. So does one that came before."""
    before = stop.interruptible
    try:
        stop.interruptible = True
        raise_if_stopped()
        yield
    finally:
        stop.interruptible = before


def raise_if_stopped() -> None:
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
