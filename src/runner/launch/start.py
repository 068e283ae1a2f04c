"""Takes a checked request to wherever its ranks are."""

from dataclasses import replace
from pathlib import Path

from ...kept_code import is_restarted
from ...utils.errors import Failure, Interrupted
from ...utils.logging.console import complain, console
from ...utils.run_folder import RunFolder
from ..jobs import existing_run, messages
from ..jobs.eval_job import check_output
from ..jobs.request import Request
from . import local, naming, placement, rank, restarts, slurm
from .fork_server import ForkServer
from .rank_info import find_rank_info


def prepare(request: Request) -> Request:
    """Settles the ranks and the folder, and refuses what can be refused before a rank starts."""
    rank_info = find_rank_info()
    config = placement.place(request.config, rank_info)
    if config["run_dir"] is None:
        training = request.kind == "train"
        path = naming.folder_for_training() if training else naming.new_folder("_eval")
        config = config | {"run_dir": str(path)}
    if request.kind == "eval":
        check_output(RunFolder(config["run_dir"]))
    existing = None
    if request.kind == "train" and rank_info is None:  # under torchrun or srun, rank 0 looks
        folder = RunFolder(config["run_dir"])
        existing = existing_run.inspect(folder, config)
        if not config["launcher"].get("node_rank") and folder.is_live():
            raise folder.in_use()
    return replace(request, config=config, restarted=is_restarted(), existing=existing)


def start(
    request: Request, server: ForkServer | None = None, *, apart: bool = False
) -> Path | None:
    """Runs a prepared request. With `apart`, even a single rank gets a process of its own."""
    config, rank_info = request.config, find_rank_info()
    if rank_info is not None:
        restarts.warn_if_no_one_restarts(config, rank_info)
        folder = rank.run(request, rank_info, _show_once)
    elif request.existing and request.existing.done:
        folder = config["run_dir"]
        messages.already_done(RunFolder(folder), request.existing.changes)
    elif config["launcher"]["kind"] == "slurm":
        folder = slurm.submit(request)
    elif (
        apart
        or restarts.allowed(config)
        or config["trainer"]["gpus"] * config["trainer"]["nodes"] > 1
    ):
        folder = local.run(request, server)
    else:  # in this process, so that breakpoint() works
        folder = rank.run(request, None, lambda failure, arose_here: None)
    return Path(folder) if folder else None


def _show_once(failure: Failure, arose_here: bool) -> None:
    """Ranks that torchrun or srun started have no parent of ours to speak for them."""
    console.failure_shown = True
    if arose_here and not isinstance(failure, Interrupted):
        complain(str(failure))
