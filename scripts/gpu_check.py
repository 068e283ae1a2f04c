"""Runs all that needs a GPU: the CUDA tests, the GPU benchmark and both GPU recipes.

The most important part comes first. Each part is stopped before eight minutes are up, and writes
its output as it goes, so even a short loan of a GPU gives results.
"""

import argparse
import json
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TextIO

ROOT = Path(__file__).resolve().parents[1]
PART_SECONDS = 450
STOP_SECONDS = 20  # for a command to end after Ctrl-C

Command = Sequence[str]  # the arguments of `python`


def parts(scratch: Path, text: Path | None, fashion_mnist: Path | None) -> dict[str, list[Command]]:
    """Each part's commands. A part with none cannot run here."""
    tests = ["-m", "pytest", "-m", "cuda or gpu", "--verbose", "--durations=5"]
    benchmark = ["scripts/benchmark.py", "--repeats=3", f"--out={scratch}"]
    benchmark += [f"--fashion-mnist={fashion_mnist}"] if fashion_mnist else []

    def timed(*cases: str) -> list[Command]:
        return [[*benchmark, *cases]] if (ROOT / benchmark[0]).exists() else []  # forks lack it

    def recipe(name: str, root: Path | None, seed: int = 0) -> list[Command]:
        if not (ROOT / "conf" / "experiment" / f"{name}.yaml").exists():
            return []
        settings = [f"experiment={name}", f"seed={seed}", f"run_dir={scratch}/{name}-{seed}"]
        settings += [f"data.root={root}"] if root else []
        return [["src/train.py", *settings, "trainer.gpus=1", "logger=none"]]

    return {
        "tests": [[*tests, "-k", "not nccl", "--numprocesses=4"]],
        "benchmark": timed("gpu-cnn", "gpu-resnet18"),
        "nccl": [[*tests, "-k", "nccl"]],
        "fashion": [c for seed in range(3) for c in recipe("fashion_fast", fashion_mnist, seed)],
        "shakespeare": recipe("shakespeare_gpu", text) if text else [],
        "large": timed("gpu-resnet50", "gpu-epoch", "gpu-save"),
    }


def run_part(commands: Sequence[Command], output: TextIO, seconds: float) -> str:
    """Returns the verdict."""
    deadline = time.monotonic() + seconds
    for command in commands:
        words = [sys.executable, "-u", *command]
        with subprocess.Popen(words, cwd=ROOT, stdout=output, stderr=output) as process:
            try:
                if process.wait(deadline - time.monotonic()) != 0:
                    return "FAILED"
            except subprocess.TimeoutExpired:
                process.send_signal(signal.SIGINT)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
                process.kill()
                return "OUT OF TIME"
    return "passed" if commands else "skipped"


def run_parts(
    chosen: Mapping[str, Sequence[Command]], out: Path, scratch: Path, seconds: float = PART_SECONDS
) -> bool:
    """Writes NAME.txt for each part, and adds its lines to results.txt. True if none failed."""
    out.mkdir(parents=True, exist_ok=True)
    verdicts, reported = [], set()
    for name, commands in chosen.items():
        start = time.monotonic()
        with (out / f"{name}.txt").open("w") as output:
            verdicts.append(run_part(commands, output, seconds))
        lines = [f"{name}: {verdicts[-1]}, after {time.monotonic() - start:.0f} s"]
        for path in sorted(set(scratch.glob("*/summary.json")) - reported):
            summary = json.loads(path.read_text())
            lines.append(f"  {path.parent.name}: {summary['metrics']}, {summary.get('seconds')}")
            reported.add(path)
        with (out / "results.txt").open("a") as results:
            for stream in (results, sys.stdout):
                print(*lines, sep="\n", file=stream, flush=True)
    return set(verdicts) <= {"passed", "skipped"}


def main() -> int:
    names = list(parts(Path(), None, None))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"parts to run; by default {', '.join(names)}")
    absolute = {"type": lambda path: Path(path).resolve()}
    parser.add_argument("--text", **absolute, help="Tiny Shakespeare, or that part is skipped")
    parser.add_argument("--fashion-mnist", **absolute, help="as data.root of data=fashion_mnist")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu-check"))
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in names]:
        parser.error(f"there is no part {unknown[0]}. There are: {', '.join(names)}")

    import torch

    if not torch.cuda.is_available():  # the tests would skip, and look as if they had passed
        parser.exit(2, "Error: torch finds no GPU here, so nothing was checked.\n")
    print(f"torch {torch.__version__}. The output goes to {arguments.out}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        known = parts(Path(scratch), arguments.text, arguments.fashion_mnist)
        chosen = {name: known[name] for name in arguments.names or known}
        return int(not run_parts(chosen, arguments.out, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
