"""Turns Ctrl-C, SIGTERM, SIGUSR1 and a closed terminal into a flag that the loop reads.

Inside `listening`, a signal only sets the flag, so that the loop can save first. Where there is
nothing to save, `interruptible` lets it raise at once. A second Ctrl-C always raises. If the loop
does not get to read the flag, the watchdog cuts a wait short, or else ends the job.
"""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from .errors import Interrupted

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
ECHO_SECONDS = 0.05  # wrappers such as `timeout` deliver one signal twice
TIDY_SECONDS = 3.0  # after a second Ctrl-C, in which a third does not break the tidying up
DATA, EVALUATION = "data", "evaluation"  # the waits after which a run can still be saved


class CutShort(BaseException):
    """Ends one of those waits. Not an Exception, so that the user's code does not catch it."""


@dataclass
class StopRequest:
    number: int = 0  # the signal, or 0
    handled: bool = False  # the main thread has had a signal
    interruptible: bool = False
    ctrl_c_at: float | None = None
    is_insisting: bool = False  # a second Ctrl-C has come
    can_leave: str = ""  # the wait that the main thread is in, if it is ready for a `CutShort`
    has_cut_short: bool = False
    to_raise: BaseException | None = None
    arrivals: int | None = None  # a pipe, to which each signal's number is written at once


# Global, because a process has one set of signal handlers. The handler and the watchdog write it,
# and the loop reads it. `listening` resets it.
stop = StopRequest()


def _on_signal(number: int, _frame: object) -> None:
    if error := stop.to_raise:  # this signal is from `raise_in_main_thread`
        stop.to_raise = None
        if stop.can_leave or not isinstance(error, CutShort):
            stop.can_leave, stop.has_cut_short = "", True
            raise error
        return
    now = time.monotonic()
    # torchrun passes a second Ctrl-C on as SIGTERM. SIGUSR1 only ever asks for a save.
    is_later = stop.ctrl_c_at is not None and now - stop.ctrl_c_at > ECHO_SECONDS
    insisting = is_later and number != signal.SIGUSR1
    if number == signal.SIGINT and stop.ctrl_c_at is None:
        stop.ctrl_c_at = now
    first, stop.handled = not stop.handled, True
    stop.number = stop.number or number
    if insisting:
        stop.ctrl_c_at, stop.is_insisting = now + TIDY_SECONDS, True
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
    vars(stop).update(vars(StopRequest()))
    with ExitStack() as undo:
        for number in handled():
            undo.callback(
                signal.signal, number, signal.signal(number, _on_signal) or signal.SIG_DFL
            )
        if handled():
            reading, writing = os.pipe()
            for end in (reading, writing):
                os.set_blocking(end, False)
                undo.callback(os.close, end)
            undo.callback(
                signal.set_wakeup_fd, signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
            )
            stop.arrivals = reading
            undo.callback(setattr, stop, "arrivals", None)
        yield


def look_for_signal() -> None:
    """For another thread. No handler runs while the main thread is blocked in C, as in NCCL."""
    with suppress(OSError):
        for number in os.read(stop.arrivals, 4096) if stop.arrivals else b"":
            if signal.getsignal(number) is _on_signal:
                stop.number = stop.number or number


def _forget_pipe() -> None:
    """Or a signal to a forked child would pass for one to its parent."""
    if stop.arrivals:
        stop.arrivals = None
        signal.set_wakeup_fd(-1)


os.register_at_fork(after_in_child=_forget_pipe)


def raise_in_main_thread(error: BaseException) -> None:
    """From another thread. A signal also wakes the main thread from a sleep or a lock."""
    ours = [number for number in STOP_SIGNALS if signal.getsignal(number) is _on_signal]
    if ours and type(stop.to_raise) is not type(error):
        stop.to_raise = error
        signal.pthread_kill(threading.main_thread().ident or 0, ours[-1])


@contextmanager
def leaving_if_stuck(wait: str) -> Iterator[None]:
    """If a stop comes, and the block gets nowhere for a few seconds, it raises `CutShort`."""
    try:
        stop.can_leave = wait
        yield
    finally:
        stop.can_leave = ""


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
