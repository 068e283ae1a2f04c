"""Starts the launcher's agent without a second import of torch, which takes seconds.

The command forks this server once it has imported torch, and before it imports any of the user's
modules. So each rank still imports those itself, and shares no open file or generator with
another. The server then forks one agent for each launch; a command may have many.

It serves CPU ranks on one Linux node only, since no others are forked. `fit` does not use it
either: a caller's process may hold anything.
"""

import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NoReturn

from ...utils import host, signals
from ...utils.logging.console import flush_streams
from ...utils.project import is_own
from ..config import Config
from . import agent, process
from .exchange import Exchange
from .rank_info import find_rank_info


class ForkedAgent:
    """Stands in for the `Popen` of an agent. The server is its parent, and reports its end."""

    def __init__(self, connection: Connection) -> None:
        self.connection, self.ended = connection, False
        self.pid: int = connection.recv()

    def poll(self) -> int | None:
        return 0 if self.ended or self.connection.poll() else None

    def wait(self) -> None:
        with suppress(EOFError):  # the server was killed
            if not self.ended:
                self.connection.recv()
        self.ended = True


class ForkServer:
    """A context manager. It does nothing until `start_if_useful` is called."""

    def __init__(self, harmless: Collection[str] = ()) -> None:
        """`harmless` names modules that the ranks may share, though they count as the user's."""
        self.harmless = {"__main__", "__mp_main__", "bootstrap", *harmless}
        self.decided = False
        self.pid = 0
        self.variables: dict[str, str | None] = {}  # those that torch was imported with

    def __enter__(self) -> "ForkServer":
        return self

    def __exit__(self, *_: object) -> None:
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def start_if_useful(self, config: Config, *, apart: bool = False) -> None:
        """Only the first call counts, since the user's modules are imported right after it."""
        first, self.decided = not self.decided, True
        trainer = config["trainer"]
        several = trainer["gpus"] not in ("auto", 1)
        here = config["launcher"]["kind"] != "slurm" and find_rank_info() is None
        here = here and trainer["nodes"] in ("auto", 1)
        may_be_cpu = trainer["device"] in ("auto", "cpu")
        if not (first and here and (several or apart) and may_be_cpu and host.is_linux()):
            return
        if any(map(is_own, sys.modules.keys() - self.harmless)):
            return  # checking a stored run has imported some already
        missing = {k: v for k, v in agent.variables(several).items() if k not in os.environ}
        if missing and "torch" in sys.modules:
            return  # torch reads these variables when it is imported
        os.environ.update(missing)
        try:
            with process.heavy_import():
                import torch
            if trainer["device"] == "cpu" or torch.accelerator.device_count() == 0:
                self.variables = _read_at_import(dict(os.environ))
                self._fork()
        finally:
            for name in missing:
                del os.environ[name]

    def _fork(self) -> None:
        self.connection, theirs = Pipe()
        flush_streams()
        with signals.blocked():  # the server stays in here: only the command ends it
            self.pid = os.fork()
            if self.pid == 0:
                try:
                    self.connection.close()
                    _serve(theirs)
                finally:
                    os._exit(1)
        theirs.close()

    def start_agent(self, exchange: Exchange, environment: dict[str, str]) -> ForkedAgent | None:
        """None if the server cannot give what a new process with `environment` would."""
        if not self.pid or _read_at_import(environment) != self.variables:
            return None
        try:
            self.connection.send((exchange.paths, environment))
            with signals.interruptible():  # the server may still be importing
                return ForkedAgent(self.connection)
        except (EOFError, OSError):  # the server is gone
            return None


def _read_at_import(environment: dict[str, str]) -> dict[str, str | None]:
    return {name: environment.get(name) for name in agent.variables(several_ranks=True)}


def _serve(connection: Connection) -> NoReturn:
    """Ends with an EOFError once the command is gone. An agent then sees its parent go."""
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    agent.import_launcher()
    server = os.getpid()
    while True:
        paths, environment = connection.recv()
        child = os.fork()
        if child == 0:
            os.setsid()  # Ctrl-C reaches the command alone, which passes it on
            connection.send(os.getpid())
            connection.close()
            os.environ.clear()
            os.environ.update(environment)
            agent.main(paths, server)
        while os.waitpid(child, os.WNOHANG)[0] == 0:
            if connection.poll(0.02):  # the command sends nothing now, so this is its end
                raise EOFError
            if stop := signal.sigtimedwait(signals.handled(), 0):  # someone has picked this process
                Exchange(paths).post("stop", stop.si_signo)
        connection.send("ended")
