"""A rank's life: join the others, do the job under the watchdog, and end as they do."""

import os
import socket
from itertools import count
from pathlib import Path

import torch
from torch.distributed import PrefixStore

from ...utils import activity, distributed, signals
from ...utils.errors import Failure, Refused, as_failure
from ...utils.logging import user_output, wandb_calls
from ...utils.logging.console import console
from ..config import schema
from ..jobs.check_job import CheckJob
from ..jobs.eval_job import EvalJob
from ..jobs.job import Job, torch_settings
from ..jobs.request import Request
from ..jobs.train_job import TrainJob
from . import placement
from .rank_info import RankInfo
from .rendezvous import Rendezvous, rendezvous
from .watchdog import Conclude, Watchdog

JOBS: dict[str, type[Job]] = {"train": TrainJob, "eval": EvalJob, "check": CheckJob}

# Global, because process groups are: under torchrun, all calls of `fit` share one rendezvous.
_jobs_so_far = count()
_rendezvous: list[Rendezvous] = []  # at most one


def run(
    request: Request, rank_info: RankInfo | None, report: Conclude, stop_file: Path | None = None
) -> str | None:
    """Does the job in this process. Every rank gets the same folder, or raises the same failure."""
    activity.reset()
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

    with torch_settings(device, trainer.deterministic), user_output.captured():
        try:
            if rank_info is not None:
                with signals.interruptible():
                    watchdog = _join(rank_info, device, trainer.timeout, conclude, stop_file)
            job = JOBS[request.kind](request, device)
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
    if watchdog is not None:
        watchdog.stop()
        distributed.barrier()  # rank 0 may hold the store, so it leaves after every watchdog
    return result


def _device(wish: str, rank_info: RankInfo | None) -> torch.device:
    if placement.device_type(wish) == "cpu":
        return torch.device("cpu")
    if rank_info is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", rank_info.local_rank if placement.gpu_count() > 1 else 0)


def _join(
    rank_info: RankInfo,
    device: torch.device,
    timeout: float,
    conclude: Conclude,
    stop_file: Path | None,
) -> Watchdog:
    if rank_info.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does; the count changes the last bits on a CPU
    if not _rendezvous:
        _rendezvous.append(rendezvous(rank_info, timeout))
    store = PrefixStore(f"job-{next(_jobs_so_far)}", _rendezvous[0].for_watchdog)
    watchdog = Watchdog(store, rank_info.rank, rank_info.world_size, timeout, conclude, stop_file)
    if rank_info.world_size > 1 or torch.distributed.is_initialized():
        distributed.connect(_rendezvous[0].for_groups, rank_info.rank, rank_info.world_size, device)
    if rank_info.by_srun and device.type == "cuda":
        cards = distributed.all_gather_object(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(cards)) < len(cards):
            raise Refused(f"{len(cards)} tasks share {len(set(cards))} GPUs. Give each task a GPU.")
    watchdog.start()
    return watchdog


def _whereabouts(rank_info: RankInfo | None) -> str:
    step = f", at step {activity.current.step}," if activity.current.step else ""
    return f"Rank {rank_info.rank if rank_info else 0} on {socket.gethostname()}{step}"
