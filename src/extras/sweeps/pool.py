"""Runs trials side by side. Each node has a worker, and this file tells it what to start."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from ... import extras, kept_code
from ...runner.config import Config
from ...runner.launch import agent, placement
from ...utils import signals
from ...utils.errors import Failure, Interrupted, RunFailed, unpack
from ...utils.logging.console import warn
from ...utils.project import PACKAGE, SOURCE
from ...utils.run_folder import RunFolder
from . import nodes, status
from .board import Board
from .nodes import Node, Seat
from .trials import Trial

POLL_SECONDS = 0.1
EXIT_SECONDS = 10
# Python's -P keeps the files of the working folder from hiding a library.
START_WORKER = (
    "import json, runpy, sys; runpy.run_path(sys.argv[1])['adopt'](); "
    f"from {PACKAGE}.extras.sweeps import worker; worker.main(*json.loads(sys.argv[2]))"
)


class Worker:
    """The command's end of a worker.py. Its answers go to a queue, and None when it is gone."""

    def __init__(
        self,
        node: Node,
        variables: dict[str, str],
        libraries: list[str],
        answers: SimpleQueue[tuple["Worker", Any]],
    ) -> None:
        self.node, self.has_had_work = node, False
        terminal = os.dup(1)
        arguments = json.dumps([2 if node.name else terminal, libraries])
        command = [sys.executable, "-Pc", START_WORKER, str(SOURCE / "bootstrap.py"), arguments]
        if node.name:
            command = [*nodes.srun(), f"--nodelist={node.name}", *command]
        with signals.blocked():
            self.process = subprocess.Popen(
                command,
                env=(nodes.outside_of_steps() if node.name else dict(os.environ)) | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[terminal],
                # Here, Ctrl-C and Ctrl-Z reach the trials directly. But srun would kill them.
                start_new_session=node.name is not None,
            )
        os.close(terminal)
        threading.Thread(target=self._listen, args=(answers,), daemon=True).start()

    def _listen(self, answers: SimpleQueue[tuple["Worker", Any]]) -> None:
        for line in self.process.stdout or ():
            if line.startswith(b'{"trial"'):  # a site's prolog may print too
                answers.put((self, json.loads(line)))
        answers.put((self, None))

    def send(self, order: dict[str, Any]) -> None:
        assert self.process.stdin
        with suppress(OSError):  # `_listen` reports its death
            self.process.stdin.write(f"{json.dumps(order)}\n".encode())
            self.process.stdin.flush()

    def close(self) -> None:
        assert self.process.stdin
        with suppress(OSError):
            self.process.stdin.close()
        if self.has_had_work or self.node.name:  # or else it may still be importing
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(EXIT_SECONDS)
        self.process.kill()
        self.process.wait()


@dataclass(frozen=True)
class Running:
    trial: Trial
    seat: Seat
    worker: Worker


class Pool:
    def __init__(self, parallel: int | str) -> None:
        self.parallel = parallel
        self.nodes = nodes.of_allocation() if nodes.uses_srun(parallel) else [nodes.this_machine()]
        self.running: dict[str, Running] = {}
        self._workers: dict[tuple[Node, str], Worker] = {}
        self._answers: SimpleQueue[tuple[Worker, Any]] = SimpleQueue()

    def warm_up(self, config: Config) -> None:
        """The workers import torch while the command checks the trials."""
        for node in self.nodes:
            self._worker(node, config)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()

    def threads(self, config: Config) -> int | None:
        """For each rank. They decide the last bits on a CPU. None leaves it to torch."""
        folder = RunFolder(config["run_dir"])
        if chosen := (dict(os.environ) | extras.variables(config)).get("OMP_NUM_THREADS"):
            return int(chosen.partition(",")[0])
        if folder.saved() and (so_far := status.threads_of(folder)):
            return so_far
        if self.parallel == "auto" or config["trainer"]["gpus"] not in ("auto", 1):
            return 1  # as each of several ranks has anywhere else
        if self.parallel == 1:
            return None
        on_a_node = math.ceil(int(self.parallel) / len(self.nodes))
        return max(1, min(node.cores for node in self.nodes) // on_a_node)

    def room_for(self, config: Config) -> int:
        """How many such trials run at once."""
        seats: list[Seat] = []
        while len(seats) != self.parallel and (seat := self._free_seat(config)):
            seats.append(seat)
            seat.take()
        for seat in seats:
            seat.leave()
        return len(seats)

    def run(self, trials: Sequence[Trial], board: Board) -> Iterator[tuple[Trial, Failure | None]]:
        """Yields each trial as it ends. After a stop, those that run save, and no more start."""
        waiting, has_told = deque(trials), False
        while self.running or (waiting and not signals.stop.number):
            while waiting and len(self.running) != self.parallel and not signals.stop.number:
                if not (seat := self._free_seat(waiting[0].config)):
                    break
                board.starting(waiting[0])
                self._start(waiting.popleft(), seat)
            if signals.stop.number and not has_told:
                has_told = True
                self._pass_on(signals.stop.number)
            board.show([(each.trial, each.seat) for each in self.running.values()])
            with suppress(Empty):
                yield from self._ended(*self._answers.get(timeout=POLL_SECONDS))

    def _free_seat(self, config: Config) -> Seat | None:
        for node in self.nodes:
            if node.name is None:  # only now, since counting them imports torch
                node.gpus = placement.gpu_count()
        has_gpus = any(node.gpus for node in self.nodes)
        need = nodes.need_of(config, self.threads(config) or 1, has_gpus)
        return nodes.free_seat(self.nodes, need, may_share=self.parallel != "auto")

    def _worker(self, node: Node, config: Config) -> Worker:
        """Libraries read some variables when they are imported, so each set has its own worker."""
        quiet = agent.variables(several_ranks=False)
        variables = {k: v for k, v in quiet.items() if k not in os.environ}
        variables |= extras.variables(config)
        if threads := self.threads(config):
            variables["OMP_NUM_THREADS"] = str(threads)
        key = node, json.dumps(variables, sort_keys=True)
        if key not in self._workers:
            if archive := kept_code.in_use():
                variables[kept_code.VARIABLE] = str(archive.path)
            libraries = ["wandb"] if config["logger"].get("kind") == "wandb" else []
            self._workers[key] = Worker(node, variables, libraries, self._answers)
        return self._workers[key]

    def _start(self, trial: Trial, seat: Seat) -> None:
        worker, is_one_of_many = self._worker(seat.node, trial.config), self.parallel != 1
        seat.take()
        self.running[trial.name], worker.has_had_work = Running(trial, seat, worker), True
        order = {
            "trial": trial.name,
            "request": asdict(trial.request),
            "gpus": seat.gpus if is_one_of_many else None,
            "quiet": is_one_of_many,
            "path": [str(Path(entry).absolute()) for entry in sys.path],
            "argv": sys.argv,
        }
        worker.send(order)

    def _pass_on(self, number: int) -> None:
        """A trial may have had the Ctrl-C itself, and after a second one it would not save."""
        for worker in self._workers.values():
            worker.send({"signal": signal.SIGUSR1 if number == signal.SIGINT else number})

    def _ended(self, worker: Worker, answer: Any) -> Iterator[tuple[Trial, Failure | None]]:
        if answer is None:
            self._forget(worker)
            names = [name for name, each in self.running.items() if each.worker is worker]
            failure: Failure | None = RunFailed("The process that had started the trial has died.")
        else:
            names, failure = [answer["trial"]], answer["failure"] and unpack(answer["failure"])
        if isinstance(failure, Interrupted):  # SLURM may tell the trials, and not the command
            signals.stop.number = signals.stop.number or failure.number
        for name in names:
            ended = self.running.pop(name)
            ended.seat.leave()
            yield ended.trial, failure

    def _forget(self, worker: Worker) -> None:
        worker.close()
        self._workers = {key: each for key, each in self._workers.items() if each is not worker}
        # A broken node would always be free, and so fail one trial after another.
        if len(self.nodes) > 1 and worker.node in self.nodes and not signals.stop.number:
            self.nodes.remove(worker.node)
            warn(f"The sweep has lost its process on {worker.node.name}, and goes on without it.")
