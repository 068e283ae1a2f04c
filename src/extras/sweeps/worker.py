"""A process that imports torch once, and then forks each trial of its node.

It imports none of the user's modules and never touches a GPU, so a trial starts as a new command
would, only sooner. Orders come on stdin and answers go to stdout, as lines of JSON, which srun can
carry to another node. When stdin ends, the sweep's command is gone, and so are the trials.
"""

import faulthandler
import io
import json
import os
import select
import signal
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from ... import kept_code
from ...runner.jobs.request import Request
from ...runner.launch import agent, process, restarts
from ...runner.launch.fork_server import ForkServer
from ...utils import signals
from ...utils.errors import RunFailed, as_failure, pack

POLL_SECONDS = 0.02
LONGEST_MESSAGE = 2000  # characters; a pipe must hold them. error.txt has the rest
STDOUT, STDERR = "stdout.txt", "stderr.txt"  # in a trial's folder, if it has no terminal


def main(terminal: int, libraries: list[str]) -> None:
    """`terminal` is the descriptor of the command's stdout, if trials may write to it."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)  # those are for the trials
    orders, answers = os.dup(0), os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(terminal, 1)
    _import_ahead(libraries)
    running: dict[int, tuple[str, int]] = {}  # by pid: a trial's name, and the pipe of its outcome
    try:
        for order in _read(orders):
            if "signal" in order:
                for pid in running:
                    os.kill(pid, order["signal"])
            elif order:
                pid, outcome = _fork(order, closing=(orders, answers))
                running[pid] = order["trial"], outcome
            for pid in list(running):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    name, outcome = running.pop(pid)
                    answer = {"trial": name, "failure": _failure(outcome, ended[1])}
                    os.write(answers, f"{json.dumps(answer)}\n".encode())
    finally:
        for pid in running:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    process.exit_at_once(0)


def _import_ahead(libraries: list[str]) -> None:
    agent.import_launcher()
    for name in ("matplotlib.figure", *libraries):
        with process.heavy_import(name):
            import_module(name)
    figure = sys.modules["matplotlib.figure"].Figure()
    figure.add_subplot()
    figure.savefig(io.BytesIO())  # the first picture loads the fonts


def _read(orders: int) -> Iterator[dict[str, Any]]:
    """Each order, and an empty one whenever none has come for a moment."""
    unfinished = b""
    while True:
        if select.select([orders], [], [], POLL_SECONDS)[0]:
            if not (chunk := os.read(orders, 2**16)):
                return
            *whole, unfinished = (unfinished + chunk).split(b"\n")
            yield from map(json.loads, whole)
        yield {}


def _fork(order: dict[str, Any], closing: tuple[int, ...]) -> tuple[int, int]:
    reading, writing = os.pipe()
    worker, pid = os.getpid(), os.fork()
    if pid == 0:
        try:
            for descriptor in (*closing, reading):
                os.close(descriptor)
            signals.exit_with_parent(worker)
            # A library's temporary folders are the worker's to remove: the next trial needs them.
            vars(weakref.finalize)["_registry"].clear()
            _be_the_trial(order, writing)
        finally:
            os._exit(1)
    os.close(writing)
    os.set_blocking(reading, False)  # a process that the trial has left may hold the other end
    return pid, reading


def _failure(outcome: int, wait_status: int) -> dict[str, Any] | None:
    with open(outcome, "rb") as pipe:
        if said := pipe.read():
            return json.loads(said)
    status = os.waitstatus_to_exitcode(wait_status)
    how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return pack(RunFailed(f"The trial died with no Python error ({how})."))


def _be_the_trial(order: dict[str, Any], outcome: int) -> NoReturn:
    from ...runner.launch.start import prepare, start

    failure = None
    with signals.listening():
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)
        try:
            request = Request.from_json(order["request"])
            _settle_in(order, request)
            with ForkServer(harmless=sys.modules) as server:
                server.start_if_useful(request.config, apart=restarts.allowed(request.config) > 0)
                start(prepare(request), server)
        except BaseException as error:
            failure = pack(as_failure(error, "The trial"))
            failure |= {key: failure[key][-LONGEST_MESSAGE:] for key in ("message", "details")}
        with suppress(OSError):
            os.write(outcome, json.dumps(failure).encode())
        process.exit_at_once(0)


def _settle_in(order: dict[str, Any], request: Request) -> None:
    """Gives this process the command's code and paths, and the trial's GPUs and output."""
    sys.path[:], sys.argv[:] = order["path"], order["argv"]
    os.environ[kept_code.VARIABLE] = str(request.code)
    kept_code.use_if_restarted()
    if order["gpus"] is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        own = [visible.split(",")[n] if visible else str(n) for n in order["gpus"]]
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(own)
    if order["quiet"]:
        folder = Path(request.config["run_dir"])
        folder.mkdir(exist_ok=True)
        for descriptor, name in ((1, STDOUT), (2, STDERR)):
            with (folder / name).open("w") as file:
                os.dup2(file.fileno(), descriptor)
    faulthandler.enable()  # a crash in C code leaves a stack
