"""Keeps the run going while its terminal takes no output: after Ctrl-S, or behind a full pipe.

A plain write would block, and the other ranks would take that for a hang. Here the output waits in
memory instead, and follows once the terminal takes it again.
"""

import io
import os
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from .. import host, signals

WAITING_WRITES = 100_000  # beyond that the oldest are dropped; log.txt still has them
USUAL_WAIT = 0.2  # seconds that a terminal may take, before it counts as paused
RETRY_SECONDS = 0.001  # macOS cannot poll a terminal


class _Backlog:
    """One for both streams, so that their lines stay in order."""

    def __init__(self) -> None:
        self.writes: deque[tuple[int, bytes]] = deque(maxlen=WAITING_WRITES)
        self.sending = threading.Lock()

    def send(self, patience: float) -> None:
        if not self.sending.acquire(blocking=False):  # the other thread sends ours too
            return
        try:
            sent_at = time.monotonic()
            while self.writes:
                descriptor, data = self.writes[0]
                try:
                    rest = data[os.write(descriptor, data) :]
                except BlockingIOError:
                    if time.monotonic() >= sent_at + patience:
                        return
                    time.sleep(RETRY_SECONDS)
                    continue
                except OSError:  # the terminal is closed
                    rest = b""
                self.writes.popleft()
                sent_at = time.monotonic()
                if rest:
                    self.writes.appendleft((descriptor, rest))
        finally:
            self.sending.release()


_backlog = _Backlog()
os.register_at_fork(after_in_child=lambda: vars(_backlog).update(vars(_Backlog())))


def catch_up() -> None:
    """Sends what is waiting, as far as the terminal takes it now."""
    _backlog.send(patience=0)


class _Output(io.RawIOBase):
    def __init__(self, number: int, name: str) -> None:
        self.number, self.name = number, name
        # Opened anew, since a descriptor shares its flags with the shell and every other process.
        flags = os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY
        # Only Linux can do that with a pipe. Elsewhere, a full one holds the run up.
        path = f"/proc/self/fd/{number}" if host.is_linux() else os.ttyname(number)
        self.own: int | None = os.open(path, flags)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if self.own is None:  # someone has kept the stream beyond the run
            return os.write(self.number, data)
        is_paused = bool(_backlog.writes)
        _backlog.writes.append((self.own, bytes(data)))
        _backlog.send(patience=0 if is_paused else USUAL_WAIT)
        return len(data)

    def release(self) -> None:
        own, self.own = self.own, None
        os.close(own or -1)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self.number

    def isatty(self) -> bool:
        return os.isatty(self.number)


@contextmanager
def survived() -> Iterator[None]:
    """Inside, sys.stdout and sys.stderr never block. The end waits for the terminal, or a stop."""
    with ExitStack() as undo:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if stream is not getattr(sys, f"__{name}__"):  # as in a notebook
                continue
            with suppress(OSError):
                if stream.isatty() or stat.S_ISFIFO(os.fstat(stream.fileno()).st_mode):
                    stream.flush()
                    output = _Output(stream.fileno(), stream.name)
                    undo.callback(output.release)
                    undo.callback(setattr, sys, name, stream)
                    text = io.TextIOWrapper(
                        output, stream.encoding, stream.errors, write_through=True
                    )
                    setattr(sys, name, text)
        undo.callback(_backlog.writes.clear)
        yield
        while _backlog.writes and not signals.stop.number:
            _backlog.send(USUAL_WAIT)
