"""A sweep's speed-up and overhead, and the cost of planning and comparing very many trials."""

import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import OURS, ROOT
from .processes import TRAIN, Result, seconds_and_memory

CORES = os.cpu_count() or 1
SETTINGS = ["model=mlp", "logger=none", "trainer.device=cpu"]
ONE_BY_ONE, SHELL, JOBLIB = f"{OURS}, one at a time", "a shell loop", "Hydra's joblib launcher"
XARGS = "the same commands, side by side with xargs"
JOBLIB_SCRIPT = """
import hydra
from instep import fit, load_config

@hydra.main(version_base="1.3")
def main(config):
    fit(load_config([*config.settings.split(), f"seed={config.seed}"]))

main()
"""


def whole_sweep(name: str, trials: int, steps: int) -> Result:
    """Seconds for so many seeds. Every trial has one thread."""
    settings, seeds = [*SETTINGS, f"trainer.max_steps={steps}"], f"seed=range({trials})"
    loop = f'seq 0 {trials - 1} | xargs -P "$0" -I N "$@" seed=N'
    joblib = [
        *(sys.executable, "with_joblib.py", "-m", f"+{seeds}", f"+settings='{' '.join(settings)}'"),
        *("hydra/launcher=joblib", f"hydra.launcher.n_jobs={CORES}"),
    ]
    command = {
        OURS: [*TRAIN, "-m", *settings, seeds, f"launcher.parallel={CORES}"],
        ONE_BY_ONE: [*TRAIN, "-m", *settings, seeds],
        SHELL: ["sh", "-c", loop, "1", *TRAIN, *settings],
        XARGS: ["sh", "-c", loop, str(CORES), *TRAIN, *settings],
        JOBLIB: joblib,
    }[name]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "with_joblib.py").write_text(JOBLIB_SCRIPT)
        environment, start = os.environ | {"OMP_NUM_THREADS": "1"}, time.perf_counter()
        subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        assert len(list(Path(folder).rglob("summary.json"))) == trials
    return seconds, None


def further_trial(name: str) -> Result:
    """Seconds that one more trial of a single step adds."""
    few, many = (whole_sweep(name, trials, steps=1)[0] for trials in (2, 8))
    return (many - few) / 6, None


def many_trials(rates: int, seeds: int) -> dict[str, float]:
    """One trial is trained. The others are copies of it, with made-up scores."""
    grid = [f"optimizer.lr=range(1,{rates + 1})", f"seed=range({seeds})", "trainer.max_steps=1"]
    sweep = [*TRAIN, "-m", *SETTINGS, *grid, "run_dir=sweep"]
    table = [sys.executable, str(ROOT / "scripts" / "compare.py"), "sweep", "--table=table.tex"]
    table += ["--metric=test/accuracy", "--baseline=optimizer.lr=1"]
    with tempfile.TemporaryDirectory() as folder:
        first = [*sweep, "optimizer.lr=range(1,2)", "seed=range(1)"]
        subprocess.run([w for w in first if w not in grid[:2]], cwd=folder, capture_output=True)
        for rate in range(1, rates + 1):
            for seed in range(rate == 1, seeds):
                _copy_trial(Path(folder, "sweep"), rate, seed)
        figures = {}
        for name, command in {"planning": sweep, "table": table}.items():
            figures[name], figures[f"{name}-memory"] = seconds_and_memory(command, folder)
    return figures


def _copy_trial(sweep: Path, rate: int, seed: int) -> None:
    source, copy = sweep / "optimizer.lr-1_seed-0", sweep / f"optimizer.lr-{rate}_seed-{seed}"
    shutil.copytree(source, copy, copy_function=os.link)
    config = (source / "config.yaml").read_text().replace("\nseed: 0", f"\nseed: {seed}")
    summary = json.loads((source / "summary.json").read_text())
    summary["metrics"]["test/accuracy"] = random.random()
    own = {"config.yaml": config.replace(" lr: 1\n", f" lr: {rate}\n")}
    for name, text in (own | {"summary.json": json.dumps(summary)}).items():
        (copy / name).unlink()
        (copy / name).write_text(text)
