"""A rank's life: join the others, do the job under the watchdog, and end as they do."""

import atexit
import os
import socket
import sys
from collections.abc import Callable
from itertools import count

import torch
from torch.distributed import HashStore, PrefixStore, Store

from ...utils import activity, distributed, signals
from ...utils.errors import Failure, Refused, RunFailed, as_failure
from ...utils.logging import paused_terminal, user_output, wandb_calls
from ...utils.logging.console import console, flush_streams, warn
from ...utils.project import PACKAGE
from ..config import masks, schema
from ..config.hydra_private import locate
from ..jobs.job import Job, torch_settings
from ..jobs.request import Request
from . import placement, restarts
from .hang_report import NETWORK_ADVICE
from .rank_info import RankInfo
from .rendezvous import Rendezvous, rendezvous
from .watchdog import Conclude, Watchdog

# Global, because process groups are: under torchrun, all calls of `fit` share one rendezvous.
_jobs_so_far = count()
_rendezvous: list[Rendezvous] = []  # at most one


def run(
    request: Request,
    rank_info: RankInfo | None,
    report: Conclude,
    launchers_signal: Callable[[], int] = lambda: 0,
) -> str | None:
    """Does the job in this process. Every rank gets the same folder, or raises the same failure."""
    activity.reset()
    masks.find(request.config)  # so that this process prints none of them
    console.rank = rank_info.rank if rank_info else 0
    console.muted = console.rank > 0
    trainer = schema.trainer(request.config)
    device = _device(trainer.device, rank_info)
    job: Job | None = None
    watchdog: Watchdog | None = None

    def conclude(failure: Failure, arose_here: bool) -> None:
        report(failure, arose_here)
        if job is not None:
            job.abandon(failure, arose_here)

    def watch(store: Store, rank: int, world_size: int) -> Watchdog:
        restarts_itself = restarts.allowed(request.config) > 0
        made = Watchdog(
            store, rank, world_size, trainer.timeout, conclude, launchers_signal, restarts_itself
        )
        made.start()
        return made

    settings = torch_settings(request.config, device)
    with settings, paused_terminal.survived(), user_output.captured():
        try:
            if rank_info is None:
                watchdog = watch(HashStore(), 0, 1)
            else:
                with signals.interruptible():
                    store = _meet(rank_info, trainer.timeout)
                    watchdog = watch(store, rank_info.rank, rank_info.world_size)
                    _connect(rank_info, device, trainer.timeout)
            job = locate(f"{PACKAGE}.{request.runs}")(request, device)
            with wandb_calls.routed(job.logs_to_wandb):
                result = job.run()
            distributed.barrier()
        except BaseException as error:
            failure = as_failure(error, _whereabouts(rank_info))
            if watchdog is None:
                conclude(failure, rank_info is None or rank_info.local_rank == 0)
            else:
                failure = watchdog.settle(failure)
            if failure is error:
                raise
            raise failure from error
        watchdog.stop()
        distributed.barrier()  # rank 0 may hold the store, so it leaves after every watchdog
    return result


def _device(wish: str, rank_info: RankInfo | None) -> torch.device:
    if (kind := placement.device_type(wish)) == "cpu":
        return torch.device("cpu")
    if rank_info is None:
        return torch.device(kind, torch.accelerator.current_device_index())
    return torch.device(kind, rank_info.local_rank if placement.gpu_count() > 1 else 0)


def _meet(rank_info: RankInfo, timeout: float) -> Store:
    """Returns the store for this job's watchdogs."""
    if rank_info.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does; the count changes the last bits on a CPU
    if not _rendezvous:
        _rendezvous.append(rendezvous(rank_info, timeout))
    return PrefixStore(f"job-{next(_jobs_so_far)}", _rendezvous[0].for_watchdog)


def _connect(rank_info: RankInfo, device: torch.device, timeout: float) -> None:
    is_needed = rank_info.world_size > 1 or torch.distributed.is_initialized()
    if is_needed and not distributed.connected():
        store = _rendezvous[0].for_groups
        try:
            distributed.connect(store, rank_info.rank, rank_info.world_size, device)
        except RuntimeError as error:
            interface = os.environ.get("GLOO_SOCKET_IFNAME", "")
            raise RunFailed(
                f"{_whereabouts(rank_info)} could not connect to the other ranks, with "
                f"GLOO_SOCKET_IFNAME={interface}:\n{str(error).strip()}\n{NETWORK_ADVICE}"
            ) from error
        atexit.register(_leave, exit_seconds(timeout), os.getpid())
    if rank_info.by_srun and device.type == "cuda":
        cards = distributed.all_gather_object(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(cards)) < len(cards):
            raise Refused(f"{len(cards)} tasks share {len(set(cards))} GPUs. Give each task a GPU.")
        if rank_info.local_size > placement.gpu_count():
            warn(
                "Each task sees only its own GPU, so NCCL may fail, or lose NVLink. Use "
                "--gpus-per-node in place of --gpus-per-task, or submit slurm/multinode.sh."
            )


def exit_seconds(timeout: float) -> float:
    """How long a rank may take to exit, once its job is done."""
    return min(timeout, 30.0)


def _leave(seconds: float, pid: int) -> None:
    """At the end of a script. Left to their destructors, NCCL's groups may hang without a limit."""
    if pid == os.getpid() and not distributed.disconnect(seconds):
        warn(f"The process groups did not close within {seconds:g}s. The run is not affected.")
        flush_streams()
        os._exit(int(hasattr(sys, "last_value")))  # that is set if the script has raised an error


def _whereabouts(rank_info: RankInfo | None) -> str:
    step = f", at step {activity.current.step}," if activity.current.step else ""
    return f"Rank {rank_info.rank if rank_info else 0} on {socket.gethostname()}{step}"
