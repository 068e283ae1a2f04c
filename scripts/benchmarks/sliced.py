"""Under torchrun: times `trainer.slices=8` and DDP on the same micro-batches, and prints JSON."""

import contextlib
import io
import json
import statistics
import sys
import tempfile

import torch.distributed as dist

from instep import fit, load_config

from . import ROOT

WORK = {
    "cnn": ["data.augment=true", "trainer.max_steps=60"],
    "gpt": ["experiment=shakespeare", f"data.root={ROOT / 'README.md'}", "trainer.max_steps=30"],
}
COMMON = ["logger=none", "trainer.log_every=5", "trainer.val_every=1000", "trainer.eval_samples=8"]
CONTENDERS = {"slices": "trainer.slices=8", "DDP": "trainer.accumulate=4"}


def milliseconds_a_step(overrides: list[str]) -> tuple[float, float | None]:
    """The median over the lines of speed.jsonl, without the first and the last."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = fit(load_config([*overrides, *COMMON, f"run_dir={folder}"]))
        figure = 0.0, None
        if dist.get_rank() == 0:
            lines = (run.folder / "speed.jsonl").read_text().splitlines()[1:-1]
            speed = statistics.median(json.loads(line)["samples_per_second"] for line in lines)
            figure = 1000 * run.config.data.batch_size / speed, run.history[-1]["train/loss"]
        dist.barrier()
    return figure


if __name__ == "__main__":
    results: dict[str, list] = {name: [] for name in CONTENDERS}
    for _ in range(int(sys.argv[1])):
        for name, setting in CONTENDERS.items():
            results[name].append(milliseconds_a_step([*WORK[sys.argv[2]], setting]))
    if dist.get_rank() == 0:
        print(json.dumps(results))
