"""Resumes and compares a run whose metrics.jsonl is long, each in a process of its own."""

import json
import math
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import ROOT
from .processes import TRAIN, seconds_and_memory

SETTINGS = ["model=mlp", "logger=none", "trainer.device=cpu", "run_dir=run"]


def measure(lines: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        first = [*TRAIN, *SETTINGS, "trainer.max_steps=2"]
        subprocess.run(first, cwd=folder, check=True, capture_output=True)
        # As if it had logged every one of so many steps.
        last = Path(folder, "run", "checkpoints", "last.pt")
        saved = torch.load(last) | {"step": lines}
        last.unlink()  # it is a hard link
        torch.save(saved, last)
        with Path(folder, "run", "metrics.jsonl").open("a") as file:
            for step in range(3, lines + 1):
                values = {"train/loss": step**-0.1, "train/grad_norm": 2 + math.sin(step)}
                print(json.dumps({"step": step, **values, "train/lr": 1e-3 / step}), file=file)
        commands = {
            "resume": [*TRAIN, *SETTINGS, f"trainer.max_steps={lines + 2}"],
            "compare": [sys.executable, str(ROOT / "scripts" / "compare.py"), "run"],
        }
        figures = {}
        for name, command in commands.items():
            figures[name], figures[f"{name}-memory"] = seconds_and_memory(command, folder)
    return figures
