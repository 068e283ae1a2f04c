"""Starts this node's ranks through torch's launcher, waits for them, and leaves none behind."""

import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from ... import extras, kept_code
from ...utils import host, signals
from ...utils.errors import Interrupted, Refused, RunFailed, unpack
from ...utils.logging.console import complain, warn
from ...utils.project import SOURCE
from ...utils.rules import seconds
from ...utils.run_folder import RunFolder
from ..config import Config
from ..jobs import code_archive
from ..jobs.request import Request
from . import placement, restarts
from .agent import variables
from .exchange import Exchange, opened
from .fork_server import ForkedAgent, ForkServer
from .rank import exit_seconds
from .rendezvous import SHORTEST_WAIT
from .watchdog import STOP_SECONDS

POLL_SECONDS = 0.02
LINGER_SECONDS = 6.0  # how long ranks may take to go, once the job has a failure

Agent = subprocess.Popen | ForkedAgent


def run(request: Request, server: ForkServer | None) -> str | None:
    failed_steps: list[int] = []
    folder = RunFolder(request.config["run_dir"])
    launches = len(folder.launches())
    while True:
        try:
            return _launch(request, server)
        except RunFailed as failure:
            if request.kind != "train" or signals.stop.number:
                raise
            if not restarts.is_due(request.config, failed_steps):
                raise
            complain(f"The failure was: {failure}")
        if request.config["trainer"]["nodes"] > 1:  # or this node would meet the others' old ranks
            with signals.interruptible():
                time.sleep(2 * LINGER_SECONDS)
        code = request.code or code_archive.kept_since(folder, launches)
        request = replace(request, restarted=True, existing=None, code=code)


def _launch(request: Request, server: ForkServer | None) -> str | None:
    config = request.config
    placement.check_importable(config)
    cpu = placement.device_type(config["trainer"]["device"]) == "cpu"
    # Forked ranks share one import of torch. But neither CUDA nor macOS's libraries survive a fork,
    # and no one may connect to the agent while it forks, which another node's ranks would.
    forks = cpu and config["trainer"]["nodes"] == 1 and host.is_linux()
    order = {
        "request": asdict(request),
        "path": [str(Path(entry).absolute()) for entry in sys.path],
        "launch": _launch_options(config, forks),
    }
    with opened() as exchange:
        exchange.post("order", order)
        environment = _environment(config, cpu)
        environment |= {kept_code.VARIABLE: request.code} if request.code else {}
        agent = _start_agent(exchange, environment, server if forks else None)
        try:
            with _suspending_too(agent):
                _wait(agent, exchange, config)
        except Interrupted as failure:
            _end_all(agent)
            _mark_if_running(request, failure)
            raise
        finally:
            _end_all(agent)
        return _outcome(request, exchange)


def _start_agent(
    exchange: Exchange, environment: dict[str, str], server: ForkServer | None
) -> Agent:
    if server is not None and (forked := server.start_agent(exchange, environment)):
        return forked
    return subprocess.Popen(
        [sys.executable, SOURCE / "bootstrap.py", json.dumps(exchange.paths), str(os.getpid())],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C reaches this process alone, which passes it on
    )


def _launch_options(config: Config, forks: bool) -> dict[str, Any]:
    trainer, launcher = config["trainer"], config["launcher"]
    options = {
        "min_nodes": trainer["nodes"],
        "max_nodes": trainer["nodes"],
        "nproc_per_node": trainer["gpus"],
        "start_method": "fork" if forks else "spawn",
    }
    if trainer["nodes"] == 1:
        return options | {
            "rdzv_backend": "c10d",
            "rdzv_endpoint": "127.0.0.1:0",
            "local_addr": "127.0.0.1",
        }
    node_rank, nodes = launcher.get("node_rank"), trainer["nodes"]
    if not launcher.get("address") or node_rank not in range(nodes):
        raise Refused(
            f"On {nodes} nodes, set launcher.address to node 0's address, and "
            f"launcher.node_rank to this node's number, from 0 to {nodes - 1}."
        )
    wait = max(seconds(trainer["timeout"]), SHORTEST_WAIT)
    return options | {
        "rdzv_backend": "static",
        "rdzv_endpoint": f"{launcher['address']}:{launcher['port']}",
        "rdzv_configs": {"rank": node_rank, "timeout": int(wait)},
    }


def _environment(config: Config, cpu: bool) -> dict[str, str]:
    several_ranks = config["trainer"]["gpus"] * config["trainer"]["nodes"] > 1
    environment = variables(several_ranks) | dict(os.environ)
    environment |= extras.variables(config)
    if cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


@contextmanager
def _suspending_too(agent: Agent) -> Iterator[None]:
    """Ctrl-Z reaches this process alone, so it passes that on."""

    def suspend(_number: int, _frame: object) -> None:
        with suppress(ProcessLookupError):
            os.killpg(agent.pid, signal.SIGSTOP)
            os.kill(agent.pid, signal.SIGCONT)  # it ends the ranks, should this process be killed
            os.kill(os.getpid(), signal.SIGSTOP)  # returns after `fg` or `bg`
            os.killpg(agent.pid, signal.SIGCONT)

    with ExitStack() as undo:
        if signals.handled() and signal.getsignal(signal.SIGTSTP) == signal.SIG_DFL:
            undo.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, suspend))
        yield


def _wait(agent: Agent, exchange: Exchange, config: Config) -> None:
    """Time counts in turns of this loop, so that a suspended command loses none."""
    left, silence, signs_of_life = math.inf, 0.0, 0
    while agent.poll() is None and left > 0:
        time.sleep(POLL_SECONDS)
        left -= POLL_SECONDS
        if exchange.read("failure"):
            left = min(left, LINGER_SECONDS)
        elif len(exchange.read("result")) == config["trainer"]["gpus"]:
            left = min(left, exit_seconds(seconds(config["trainer"]["timeout"])))
        elif number := signals.stop.number:
            if not exchange.read("started"):  # there is nothing to save yet
                raise Interrupted(number)
            if not exchange.read("stop"):
                exchange.post("stop", number)
            silence += POLL_SECONDS
            if (alive := len(exchange.read("alive"))) > signs_of_life:
                silence, signs_of_life = 0.0, alive
            if silence > STOP_SECONDS and not exchange.read("result"):
                frozen = Interrupted(
                    number, "Every rank is frozen, so it ends without saving again."
                )
                warn(str(frozen))
                raise frozen
            if silence > STOP_SECONDS:  # they are done, and only wait for a paused terminal
                return


def _end_all(agent: Agent) -> None:
    """The ranks and their loader workers are all in the agent's process group."""
    deadline = time.monotonic() + 2
    with suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.killpg(agent.pid, signal.SIGKILL)
            agent.wait()
            time.sleep(0.01)
    agent.wait()  # also if it had ended by itself


def _outcome(request: Request, exchange: Exchange) -> str | None:
    if failures := exchange.read("failure"):
        failure = unpack(failures[0])
    elif results := exchange.read("result"):
        return results[0]
    elif deaths := exchange.read("death"):
        failure = unpack(deaths[0])
    else:
        failure = RunFailed("The launcher died before the ranks were done.")
    if not isinstance(failure, Refused):
        _mark_if_running(request, failure)
    raise failure


def _mark_if_running(request: Request, failure: RunFailed | Interrupted) -> None:
    """For when no rank lived to say how the run ended."""
    if request.kind == "train":
        folder = RunFolder(request.config["run_dir"])
        if folder.read_summary().get("status") == "running" and not folder.is_live():
            folder.mark(failure)
