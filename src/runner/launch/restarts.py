"""`launcher.restarts`: whether a job that has failed starts again, from its last checkpoint."""

import os
from pathlib import Path

from ...kept_code import FAILED_STEPS
from ...utils.logging.console import console, warn
from ...utils.run_folder import DONE, RunFolder
from ..config import Config
from .rank_info import RankInfo


def allowed(config: Config) -> int:
    return config["launcher"]["restarts"]


def is_due(config: Config, failed_steps: list[int]) -> bool:
    """Call it after each failure. It adds to `failed_steps`, and says what happens next."""
    folder, limit = RunFolder(config["run_dir"]), allowed(config)
    summary = folder.read_summary()
    if not limit or summary.get("status") in DONE:
        return False
    # If every rank was killed, none could say where. The run's last sign of life stands in.
    step = summary.get("failed_at") or folder.last_step()
    verdict = ""
    if step in failed_steps:
        verdict = f"It has failed twice at step {step}, so it is not started again."
    elif len(failed_steps) >= limit:
        verdict = f"It has used all of launcher.restarts={limit}, so it is not started again."
    failed_steps.append(step)
    console.log = folder.log
    warn(verdict or f"Starting the run again: restart {len(failed_steps)} of {limit}.")
    console.log = None
    return not verdict


def answer_job_script(config: Config, run_dir: str | Path) -> bool:
    """slurm/multinode.sh asks after a failure, and keeps the printed steps for the next time."""
    failed_steps = [int(step) for step in os.environ[FAILED_STEPS].split()]
    answer = is_due(config | {"run_dir": run_dir}, failed_steps)
    print(*failed_steps)
    return answer


def warn_if_no_one_restarts(config: Config, rank_info: RankInfo) -> None:
    if allowed(config) and FAILED_STEPS not in os.environ and rank_info.rank == 0:
        other = "Submit slurm/multinode.sh" if rank_info.by_srun else "Give torchrun --max-restarts"
        warn(f"launcher.restarts has no effect on ranks that you start yourself. {other} instead.")
