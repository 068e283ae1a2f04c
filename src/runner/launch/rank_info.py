"""Whether this process is already a rank of a job that torchrun or srun started, and which."""

import os
from dataclasses import dataclass
from pathlib import Path

from ...utils import signals

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM's ids for the batch script and for salloc's shell


@dataclass(frozen=True)
class RankInfo:
    """A process's place in a job that torchrun or srun started."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int
    nodes: int
    by_srun: bool = False


def find_rank_info() -> RankInfo | None:
    env = os.environ
    if all(name in env for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR")):
        world_size = int(env["WORLD_SIZE"])
        local_size = int(env.get("LOCAL_WORLD_SIZE", world_size))
        nodes = int(env.get("GROUP_WORLD_SIZE", world_size // local_size))
        return RankInfo(int(env["RANK"]), world_size, int(env["LOCAL_RANK"]), local_size, nodes)
    # SLURM_NTASKS is also set in shells where no other task exists; a step's variables are not.
    in_step = int(env.get("SLURM_STEP_ID", _FIRST_SPECIAL_STEP)) < _FIRST_SPECIAL_STEP
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if in_step and (tasks > 1 or "MASTER_PORT" in env) and not _is_below_a_shell():
        nodes = int(env["SLURM_STEP_NUM_NODES"])
        rank, local_rank = int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"])
        return RankInfo(rank, tasks, local_rank, -(-tasks // nodes), nodes, by_srun=True)
    return None


def _is_below_a_shell() -> bool:
    """The shell of `srun --pty` has a step's variables, though the other tasks do not run this.

    All that it starts or submits inherits SLURM_PTY_PORT. But srun feeds a real first task through
    a pipe, where that shell has a terminal, and a batch script has nothing.
    """
    env = os.environ
    if "SLURM_PTY_PORT" not in env or env.get("SLURM_PROCID", "0") != "0":
        return False
    task = env.get("SLURM_TASK_PID")
    is_the_task_itself = task == str(os.getpid()) and os.isatty(0)
    return not (is_the_task_itself or Path(f"/proc/{task}/fd/0").is_fifo())


def exit_with_torchrun() -> None:
    """Its ranks would outlive a torchrun that is killed."""
    if find_rank_info() is not None and "TORCHELASTIC_RUN_ID" in os.environ:
        signals.exit_with_parent(os.getppid())
