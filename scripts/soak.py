"""Kills a 3-rank run at random moments with random signals, and compares it with an unbroken one.

Run it as `python scripts/soak.py --kills 100`. It needs psutil, which the dev extra has. With
`--slices 8`, the run has that `trainer.slices`, and each launch takes from 1 to 8 ranks at random.
With `--strategy fsdp`, the run is sharded. With `--sweep`, it is a halving sweep, with from 2
to 4 trials at once. With `--large`, its checkpoints are written in the background.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from instep.utils import checkpoint_file

TRAIN = [sys.executable, str(Path(__file__).resolve().parents[1] / "src" / "train.py")]
SETTINGS = [
    *("trainer.device=cpu", "logger=none", "model.width=4", "model.hidden=16"),
    *("data.augment=true", "data.batch_size=32", "trainer.val_every=20", "trainer.log_every=3"),
    *("checkpoint.every=7", "checkpoint.keep=2", "schedule=plateau", "schedule.cut=0.9"),
]
SWEEP = ["sweep=halving", "halving.factor=2", "optimizer.lr=1e-5,1e-4,1e-3,1e-2", "seed=0,1"]
SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
TARGETS = ("the command", "one process", "every process")
STEPS_PER_KILL = 10
HANG_SECONDS = 120


class Launch:
    def __init__(self, folder: Path, settings: list[str], ranks: int) -> None:
        self.token, self.log = uuid.uuid4().hex, folder.with_suffix(".log")
        self.is_sweep = SWEEP[0] in settings
        width = f"launcher.parallel={ranks}" if self.is_sweep else f"trainer.gpus={ranks}"
        command = [*TRAIN, *SETTINGS, *settings, width, f"run_dir={folder}"]
        with self.log.open("w") as log:
            environment = os.environ | {"SOAK_TOKEN": self.token, "OMP_NUM_THREADS": "1"}
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def processes(self) -> list[psutil.Process]:
        """All that this launch has started, orphans too."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                found += [process] * (process.environ().get("SOAK_TOKEN") == self.token)
        return found

    def wait_for(self, condition: Callable[[], object], seconds: float, problem: str) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                stacks = self.stacks()
                self.send(signal.SIGKILL, self.processes())
                sys.exit(f"{problem}: {self.process.args}\n{self.log.read_text()}\n{stacks}")
            time.sleep(0.01)

    def stacks(self) -> str:
        if not shutil.which("py-spy"):
            return "Install py-spy to see where each process stood."
        dump = ["py-spy", "dump", "--native", "--pid"]
        return "\n".join(
            subprocess.run([*dump, str(each.pid)], capture_output=True, text=True).stdout
            for each in self.processes()
        )

    def send(self, number: int, processes: list[psutil.Process]) -> None:
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(number)

    def finish(self, seconds: float) -> int:
        self.wait_for(lambda: self.process.poll() is not None, seconds, "It hung")
        self.wait_for(lambda: not self.processes(), 10, "It left a process behind")
        return self.process.returncode


def strike(launch: Launch, dice: random.Random) -> str | None:
    """Signals the launch, mostly while it trains. Returns what it did, unless it was too late."""
    early = dice.random() < 0.15

    def training() -> bool:
        sign = " trials at once" if launch.is_sweep else " steps of "
        return sign in launch.log.read_text() or launch.process.poll() is not None

    if not early:
        launch.wait_for(training, HANG_SECONDS, "It did not start")
    time.sleep(dice.uniform(0.2, 8) if early else dice.uniform(0, 5 if launch.is_sweep else 0.6))
    number, target, alive = dice.choice(SIGNALS), dice.choice(TARGETS), launch.processes()
    if launch.process.poll() is not None or not alive:
        return None
    chosen = {"the command": alive[:1], "one process": [dice.choice(alive)], "every process": alive}
    had_begun = training()
    launch.send(number, chosen[target])
    if (number == signal.SIGKILL and not had_begun) or (launch.is_sweep and target == TARGETS[1]):
        # The command trains on if that was only the fork server, or one of a sweep's processes.
        time.sleep(dice.uniform(0, 3) if launch.is_sweep else 0)
        launch.wait_for(training, HANG_SECONDS, "It hung")
        launch.send(signal.SIGTERM, alive[:1])
    return f"{number.name} to {target}"


def differences(folder: Path, reference: Path) -> list[str]:
    if trials := sorted(path.parent.name for path in reference.glob("*/run.json")):
        return [f"{n}: {what}" for n in trials for what in differences(folder / n, reference / n)]

    def facts(run: Path) -> dict:
        saved = checkpoint_file.read(run / "checkpoints" / "last.pt")
        summary = json.loads((run / "summary.json").read_text())
        moments = [t for state in saved["phases"][0]["optimizer"].values() for t in state.values()]
        return {
            "weights": [tensor.tolist() for tensor in saved["model"].values()],
            "optimizer": [tensor.tolist() for tensor in moments],
            "metrics.jsonl": (run / "metrics.jsonl").read_text(),
            "kept checkpoints": sorted(path.name for path in run.glob("checkpoints/step_*")),
            "kept shards": sorted(path.name[:8] for path in run.glob("checkpoints/shards/*")),
            **{key: summary[key] for key in ("status", "best", "metrics", "weights_hash")},
        }

    ours, theirs = facts(folder), facts(reference)
    return [name for name in ours if ours[name] != theirs[name]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slices", type=int)
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--large", action="store_true")
    arguments = parser.parse_args()
    dice, steps = random.Random(arguments.seed), STEPS_PER_KILL * max(arguments.kills, 10)
    strikes: Counter[str] = Counter()
    settings, slowest = (
        [f"trainer.max_steps={steps}", f"trainer.strategy={arguments.strategy}"],
        0.0,
    )
    counts = [3]
    if arguments.slices:
        settings.append(f"trainer.slices={arguments.slices}")
        counts = list(range(1, arguments.slices + 1))
    if arguments.large:
        settings.append("model.hidden=4096")
    if arguments.sweep:
        settings += [*SWEEP, f"halving.first_step={steps // 4 + 1}"]
        counts = [2, 3, 4]
    with tempfile.TemporaryDirectory() as name:
        reference, number = Path(name, "unbroken"), 0
        if (unbroken := Launch(reference, settings, counts[0])).finish(HANG_SECONDS + steps):
            sys.exit(unbroken.log.read_text())
        while strikes.total() < arguments.kills:  # a run that finishes too soon gets a successor
            folder, status = Path(name, f"run-{(number := number + 1)}"), None
            while status != 0:
                ranks = dice.choice(counts)
                launch = Launch(folder, settings, ranks)
                blow = strike(launch, dice) if strikes.total() < arguments.kills else None
                struck = time.monotonic()
                status = launch.finish(20 if blow else HANG_SECONDS + steps)
                if blow:
                    strikes[blow] += 1
                    slowest = max(slowest, time.monotonic() - struck)
                    print(
                        f"{strikes.total():4}  {ranks} at once, {blow}: exit status {status}",
                        flush=True,
                    )
                if status == 2 or (status > 0 and not blow) or (status == 1 and "KILL" not in blow):
                    sys.exit(f"It failed:\n{launch.log.read_text()}")
            if different := differences(folder, reference):
                sys.exit(f"Run {number} differs from the unbroken one in: {', '.join(different)}")
    print("".join(f"\n{count:4}  {blow}" for blow, count in sorted(strikes.items())))
    print(
        f"{strikes.total()} kills in {number} run(s) of {steps} steps: "
        "no hang, no process left, the same bits."
    )
    print(f"The slowest launch was gone {slowest:.1f} s after its signal.")


if __name__ == "__main__":
    main()
