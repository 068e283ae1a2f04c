"""The commands that a run records, and prints for the user to continue it."""

import os
import shlex
import sys
from pathlib import Path

from ..launch.rank_info import Seat, find_seat


def as_given() -> str:
    return shlex.join([*_program(), *sys.argv[1:]])


def to_resume(config_dir: str | None, has_node_rank: bool) -> str:
    """The run's folder goes between the braces."""
    seat, note = find_seat(), ""
    words = _sbatch(seat) if seat and seat.by_srun else _program()
    if config_dir:
        words += ["--config-dir", config_dir]
    if has_node_rank:
        note = " launcher.node_rank=N  # on every node, with its own N"
    elif seat and seat.nodes > 1 and not seat.by_srun:
        note = "  # on every node, under torchrun as before"
    return f"{shlex.join(words)} resume={{}}{note}"


def _program() -> list[str]:
    return ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]


def _sbatch(seat: Seat) -> list[str]:
    if int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
        shape = [f"--gpus-per-node={seat.local_size}"]
    else:
        shape = ["--gpus-per-node=0", f"--ntasks-per-node={seat.local_size}"]
    return ["sbatch", f"--nodes={seat.nodes}", *shape, "slurm/multinode.sh"]
