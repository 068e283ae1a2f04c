"""What needs a fresh process: start-up, memory, two ranks; and the time that a save takes."""

import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from instep import Mean, Schedule, fit, load_config
from instep.tasks.classify import Classify

from . import ROOT

Result = tuple[float, None]
PATH = os.pathsep.join(filter(None, [str(ROOT / "scripts"), os.environ.get("PYTHONPATH")]))
TRAIN = [sys.executable, str(ROOT / "src" / "train.py")]
BARE_SCRIPT = "a bare torchrun script"


class Announcing(Schedule):
    def factor(self, steps_done: int, total: int) -> float:
        if steps_done == 0:
            print("FIRST STEP", flush=True)
        return 1.0


def _start(command: list[str], folder: str) -> subprocess.Popen:
    environment = os.environ | {"PYTHONPATH": PATH, "OMP_NUM_THREADS": "1"}
    environment.pop("WANDB_SERVICE", None)  # or it would borrow this process's, already started
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, **pipes)


def _torchrun(ranks: int) -> list[str]:
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def _training(name: str, ranks: int, steps: int, folder: str) -> list[str]:
    if name == BARE_SCRIPT:
        return [*_torchrun(ranks), str(Path(__file__).with_name("bare_script.py"))]
    if name == "Lightning":
        script = Path(__file__).with_name("lightning_script.py")
        return [sys.executable, str(script), str(ranks), str(steps), folder]
    return [
        *(*TRAIN, "model=mlp", "data=fashion_mnist", f"data.root={os.environ['FASHION_MNIST']}"),
        *("data.augment=false", "schedule=constant", f"schedule._target_={__name__}.Announcing"),
        *("logger.mode=offline", "trainer.device=cpu"),
        *(f"trainer.gpus={ranks}", f"trainer.max_steps={steps}"),
    ]


def first_step(name: str, ranks: int) -> Result:
    """Seconds from the command until every rank is at its first step, with W&B offline."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        process = _start(_training(name, ranks, 2, folder), folder)
        lines = [(line, time.perf_counter()) for line in process.stdout]
        if process.wait():
            raise RuntimeError("".join(line for line, _ in lines))
    moments = [moment for line, moment in lines for _ in range(line.count("FIRST STEP"))]
    if len(moments) != ranks:
        raise RuntimeError(f"{name} announced {len(moments)} first steps on {ranks} ranks")
    return moments[-1] - start, None


def sweep_check(rates: int, seeds: int) -> Result:
    """Seconds from the command to the start of its first trial."""
    swept = [
        f"optimizer.lr={','.join(f'{n + 1}e-4' for n in range(rates))}",
        f"seed=range({seeds})",
    ]
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        process = _start([*TRAIN, "-m", *swept], folder)
        next(line for line in process.stdout if "=== Trial 1/" in line)
        seconds = time.perf_counter() - start
        process.terminate()
        process.communicate()
    return seconds, None


def seconds_and_memory(command: list[str], folder: str) -> tuple[float, float]:
    """The memory is the process's peak, in MB."""
    peak, start, process = 0, time.perf_counter(), _start(command, folder)
    # A child's rusage would start from this process's own peak.
    while process.poll() is None:
        status = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()
        peak = max(peak, int(status[0]) if status else 0)
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(process.stdout.read())
    return time.perf_counter() - start, peak / 1000


def peak_memory(name: str, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        return seconds_and_memory(_training(name, 1, steps, folder), folder)[1], None


def answer(*command: str) -> Result:
    start = time.perf_counter()
    subprocess.run(command, capture_output=True, check=False)
    return time.perf_counter() - start, None


def two_ranks(module: str, repeats: int, work: str = "") -> dict[str, list]:
    return on_ranks(2, module, str(repeats), work)


def on_ranks(ranks: int, module: str, *arguments: str) -> dict:
    """Runs the module under torchrun, and returns the JSON that it prints."""
    command = [*_torchrun(ranks), "-m", f"{__package__}.{module}", *arguments]
    output = _start(command, str(ROOT)).communicate()[0]
    reports = [line for line in output.splitlines() if line.startswith("{")]
    if not reports:
        raise RuntimeError(output)
    return json.loads(reports[-1])


def large_set(size: int, figure: int) -> Result:
    command = [sys.executable, "-m", f"{__package__}.large_set", str(size)]
    output = _start(command, str(ROOT)).communicate()[0]
    return float(output.splitlines()[-1].split()[figure]), None


def sft(contender: str) -> tuple[float, float]:
    return getattr(import_module(f"{__package__}.sft"), contender)()  # it needs the extra hf


SAVES = 3
STEPS: list[tuple[float, float]] = []  # when each began and ended


class Heavy(nn.Module):
    """A tiny model with a gigabyte of frozen weights."""

    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(784, 10)
        self.ballast = nn.ParameterList(torch.rand(2**22) for _ in range(60)).requires_grad_(False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(images.flatten(1))


class Waiting(Classify):
    """Its steps leave a save the time to end, as those between two real saves do."""

    folder: Path

    def loss(self, batch: Any) -> Mean:
        if self.training:
            start = time.perf_counter()
            time.sleep(1)
            while any(self.folder.glob("checkpoints/.*.tmp")):
                time.sleep(0.5)
            STEPS.append((start, time.perf_counter()))
        return super().loss(batch)


def our_save(device: str) -> Result:
    """All the time between two steps. It leaves out the run's first save, which gets the memory."""
    STEPS.clear()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        settings = [
            "logger=none",
            "trainer.gpus=1",
            f"trainer.device={device}",
            "checkpoint.every=1",
        ]
        config = load_config([*settings, f"trainer.max_steps={SAVES + 2}", f"run_dir={folder}"])
        config.model, Waiting.folder = {"_target_": f"{__name__}.Heavy"}, Path(folder)
        config.task = {"_target_": f"{__name__}.Waiting"}
        with contextlib.redirect_stdout(io.StringIO()):
            fit(config)
    return sum(later[0] - step[1] for step, later in pairwise(STEPS[1:])) / SAVES, None


def plain_save(device: str, to_the_disk: bool) -> Result:
    state = Heavy().to(device).state_dict()
    with tempfile.TemporaryDirectory(dir=".") as name:
        start = time.perf_counter()
        for _ in range(SAVES):
            torch.save(state, Path(name, "last"))
            if to_the_disk:
                with Path(name, "last").open("rb") as file:
                    os.fsync(file.fileno())
        return (time.perf_counter() - start) / SAVES, None
