"""The commands that a run records, and prints for the user to continue it."""

import os
import shlex
import sys
from pathlib import Path

from ..launch.rank_info import RankInfo, find_rank_info


def as_given() -> str:
    return shlex.join([*_program(), *sys.argv[1:]])


def to_resume(config_dir: str | None, has_node_rank: bool) -> str:
    """The run's folder goes between the braces."""
    rank_info, note = find_rank_info(), ""
    words = _sbatch(rank_info) if rank_info and rank_info.by_srun else _program()
    if config_dir:
        words += ["--config-dir", config_dir]
    if has_node_rank:
        note = " launcher.node_rank=N  # on every node, with its own N"
    elif rank_info and rank_info.nodes > 1 and not rank_info.by_srun:
        note = "  # on every node, under torchrun as before"
    return f"{shlex.join(words)} resume={{}}{note}"


def _program() -> list[str]:
    return ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]


def _sbatch(rank_info: RankInfo) -> list[str]:
    nodes, ranks = f"--nodes={rank_info.nodes}", rank_info.local_size
    if int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
        return ["sbatch", nodes, f"--gpus-per-node={ranks}", "slurm/multinode.sh"]
    return ["sbatch", nodes, f"--ntasks-per-node={ranks}", "slurm/own_flags.sh"]
