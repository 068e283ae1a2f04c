"""Seconds to the first step of a new and of a resumed run, and the peak memory, by the set's size.

Given a size, it prints those three numbers. Each size needs a process of its own.
"""

import contextlib
import io
import sys
import tempfile
import time
from pathlib import Path

import torch

from instep import fit, load_config
from instep.tasks.classify import Classify

steps: list[float] = []


class Counted(torch.utils.data.Dataset):
    info = {"num_classes": 2}  # noqa: RUF012

    def __init__(self, size: int, shift: float = 0) -> None:
        self.size, self.shift = size, shift

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((1, 2, 2), index % 9973 / 9973 + self.shift), index % 2


class Timed(Classify):
    def after_step(self) -> None:
        steps.append(time.perf_counter())


def seconds_to_first_step(*overrides: str) -> float:
    config = load_config(list(overrides))
    steps.clear()
    start = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        fit(config)
    return steps[0] - start


if __name__ == "__main__":
    settings = ["data=dataset", "model=mlp", "logger=none", "trainer.device=cpu"]
    settings += [
        "task._target_=__main__.Timed",
        "++data.val={_target_:__main__.Counted,size:9,shift:1}",
    ]
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"warm-up": 1000, "run": int(sys.argv[1])}
        for name, size in sizes.items():
            own = [*settings, f"++data.train={{_target_:__main__.Counted,size:{size}}}"]
            new = seconds_to_first_step(*own, f"run_dir={folder}/{name}", "trainer.max_steps=2")
        # As if it had come to its millionth step.
        last = Path(folder, "run", "checkpoints", "last.pt")
        torch.save(torch.load(last) | {"step": 10**6}, last)
        resumed = seconds_to_first_step(f"resume={folder}/run", f"trainer.max_steps={10**6 + 2}")
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(new, resumed, int(peak) / 1000)
