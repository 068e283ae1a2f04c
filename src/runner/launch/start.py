"""Takes a checked request to wherever its ranks are."""

from dataclasses import replace
from pathlib import Path

from ...utils.errors import Failure, Interrupted
from ...utils.logging.console import complain, console
from ...utils.run_folder import RunFolder
from ..jobs import messages, resuming
from ..jobs.eval_job import check_output
from ..jobs.request import Request
from . import local, naming, placement, rank, slurm
from .rank_info import find_rank_info, restarted


def prepare(request: Request) -> Request:
    """Settles the ranks and the folder, and refuses what can be refused before a rank starts."""
    rank_info = find_rank_info()
    config = placement.place(request.config, rank_info)
    if request.kind != "check" and config["run_dir"] is None:
        training = request.kind == "train"
        path = naming.folder_for_training() if training else naming.new_folder("_eval")
        config = config | {"run_dir": str(path)}
    if request.kind == "eval":
        check_output(RunFolder(config["run_dir"]))
    if request.kind == "train" and rank_info is None:  # among ranks, rank 0 looks for all
        folder = RunFolder(config["run_dir"])
        resuming.inspect(folder, config)
        if not config["launcher"].get("node_rank") and folder.is_live():
            raise folder.in_use()
    return replace(request, config=config, restarted=restarted())


def start(request: Request, *, apart: bool = False) -> Path | None:
    """Runs a prepared request. With `apart`, even a single rank gets a process of its own."""
    config, rank_info = request.config, find_rank_info()
    if rank_info is not None:
        folder = rank.run(request, rank_info, _show_once)
    elif request.kind == "train" and _already_done(request):
        folder = config["run_dir"]
    elif config["launcher"]["kind"] == "slurm":
        folder = slurm.submit(request)
    elif apart or config["trainer"]["gpus"] * config["trainer"]["nodes"] > 1:
        folder = local.run(request)
    else:  # in this process, so that breakpoint() works
        folder = rank.run(request, None, lambda failure, arose_here: None)
    return Path(folder) if folder else None


def _already_done(request: Request) -> bool:
    folder = RunFolder(request.config["run_dir"])
    existing = resuming.inspect(folder, request.config)
    if existing.done:
        messages.already_done(folder, existing.changes)
    return existing.done


def _show_once(failure: Failure, arose_here: bool) -> None:
    """Ranks that torchrun or srun started have no parent of ours to speak for them."""
    console.failure_shown = True
    if arose_here and not isinstance(failure, Interrupted):
        complain(str(failure))
