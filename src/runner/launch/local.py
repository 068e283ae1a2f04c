"""Starts this node's ranks through torch's launcher, waits for them, and leaves none behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ...utils import files, signals
from ...utils.errors import Interrupted, Refused, RunFailed, unpack
from ...utils.project import SOURCE
from ...utils.rules import seconds
from ...utils.run_folder import RunFolder
from ..config import Config
from ..jobs.request import Request
from . import placement
from .agent import variables
from .fork_server import ForkedAgent, ForkServer

LINGER_SECONDS = 6.0  # how long ranks may take to go, once the job has a failure

Agent = subprocess.Popen | ForkedAgent


def run(request: Request, server: ForkServer | None) -> str | None:
    config = request.config
    placement.check_importable(config)
    cpu = placement.device_type(config["trainer"]["device"]) == "cpu"
    order = {
        "request": asdict(request),
        "path": [str(Path(entry).absolute()) for entry in sys.path],
        "launch": _launch_options(config, cpu),
    }
    with tempfile.TemporaryDirectory(prefix="ranks-", ignore_cleanup_errors=True) as name:
        exchange = Path(name)
        (exchange / "order.json").write_text(json.dumps(order))
        agent = _start_agent(exchange, _environment(config, cpu), server if cpu else None)
        try:
            _wait(agent, exchange)
        except Interrupted as failure:
            _end_all(agent)
            _mark_if_running(request, failure)
            raise
        finally:
            _end_all(agent)
        return _outcome(request, exchange)


def _start_agent(exchange: Path, environment: dict[str, str], server: ForkServer | None) -> Agent:
    if server is not None and (forked := server.start_agent(exchange, environment)):
        return forked
    return subprocess.Popen(
        [sys.executable, SOURCE / "bootstrap.py", exchange, str(os.getpid())],
        env=environment,
        stdin=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C reaches this process alone, which passes it on
    )


def _launch_options(config: Config, cpu: bool) -> dict[str, Any]:
    trainer, launcher = config["trainer"], config["launcher"]
    options = {
        "min_nodes": trainer["nodes"],
        "max_nodes": trainer["nodes"],
        "nproc_per_node": trainer["gpus"],
        # Forked ranks share one import of torch. CUDA does not survive a fork.
        "start_method": "fork" if cpu and sys.platform == "linux" else "spawn",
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
    return options | {
        "rdzv_backend": "static",
        "rdzv_endpoint": f"{launcher['address']}:{launcher['port']}",
        "rdzv_configs": {"rank": node_rank, "timeout": int(max(seconds(trainer["timeout"]), 20))},
    }


def _environment(config: Config, cpu: bool) -> dict[str, str]:
    several_ranks = config["trainer"]["gpus"] * config["trainer"]["nodes"] > 1
    environment = variables(several_ranks) | dict(os.environ)
    if cpu:
        environment["CUDA_VISIBLE_DEVICES"] = ""
    return environment


def _wait(agent: Agent, exchange: Path) -> None:
    deadline = float("inf")
    while agent.poll() is None and time.monotonic() < deadline:
        time.sleep(0.02)
        if signals.stop.number and not (exchange / "stop").exists():
            if not (exchange / "started").exists():
                raise Interrupted(signals.stop.number)
            files.write_text(exchange / "stop", str(signals.stop.number))
        if (exchange / "failure.json").exists():
            deadline = min(deadline, time.monotonic() + LINGER_SECONDS)


def _end_all(agent: Agent) -> None:
    """The ranks and their loader workers are all in the agent's process group."""
    deadline = time.monotonic() + 2
    with suppress(ProcessLookupError, PermissionError):
        while time.monotonic() < deadline:
            os.killpg(agent.pid, signal.SIGKILL)
            agent.wait()
            time.sleep(0.01)
    agent.wait()  # also if it had ended by itself


def _outcome(request: Request, exchange: Path) -> str | None:
    def read(name: str) -> Any:
        return json.loads((exchange / name).read_text())

    if (exchange / "failure.json").exists():
        failure = unpack(read("failure.json"))
    elif (exchange / "result.json").exists():
        return read("result.json")
    elif (exchange / "death.json").exists():
        failure = unpack(read("death.json"))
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
