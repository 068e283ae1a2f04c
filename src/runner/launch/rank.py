"""A rank's life: meet the others, do the job under the watchdog, and end as they do."""

import os
import socket
from itertools import count
from pathlib import Path

import torch
from torch.distributed import PrefixStore

from ...utils import activity, distributed, signals
from ...utils.errors import Ending, Refused, as_ending
from ...utils.logging.console import console
from ...utils.rules import seconds
from ..jobs.check_job import Checking
from ..jobs.eval_job import Evaluating
from ..jobs.job import Job, torch_settings
from ..jobs.request import Request
from ..jobs.train_job import Training
from . import placement
from .rank_info import Seat
from .rendezvous import Meeting, meet
from .watchdog import Conclude, Watchdog

JOBS: dict[str, type[Job]] = {"train": Training, "eval": Evaluating, "check": Checking}

_jobs_so_far = count()
_meetings: list[Meeting] = []  # at most one: under torchrun, all jobs share the process groups


def run(
    request: Request, seat: Seat | None, report: Conclude, stop_file: Path | None = None
) -> str | None:
    """Does the job in this process. Every rank gets the same folder, or raises the same ending."""
    activity.reset()
    console.muted = seat is not None and seat.rank > 0
    trainer = request.config["trainer"]
    device = _device(trainer["device"], seat)
    job: Job | None = None
    watchdog: Watchdog | None = None

    def conclude(ending: Ending, arose_here: bool) -> None:
        report(ending, arose_here)
        if job is not None:
            job.abandon(ending, arose_here)

    with torch_settings(device, trainer["deterministic"]):
        try:
            if seat is not None:
                watchdog = _join(seat, device, seconds(trainer["timeout"]), conclude, stop_file)
            job = JOBS[request.kind](request, device)
            result = job.run()
            signals.defer()
            distributed.barrier()
        except BaseException as error:
            signals.defer()
            ending = as_ending(error, _whereabouts(seat))
            if watchdog is None:
                conclude(ending, seat is None or seat.local_rank == 0)
            else:
                ending = watchdog.settle(ending)
            if ending is error:
                raise
            raise ending from error
    if watchdog is not None:
        watchdog.stop()
        distributed.barrier()  # rank 0 may hold the store, so it leaves after every watchdog
    return result


def _device(wish: str, seat: Seat | None) -> torch.device:
    if placement.device_type(wish) == "cpu":
        return torch.device("cpu")
    if seat is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cuda", seat.local_rank if placement.gpu_count() > 1 else 0)


def _join(
    seat: Seat, device: torch.device, timeout: float, conclude: Conclude, stop_file: Path | None
) -> Watchdog:
    if seat.world_size > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)  # as torchrun does; the count changes the last bits on a CPU
    if not _meetings:
        _meetings.append(meet(seat, timeout))
    store = PrefixStore(f"job-{next(_jobs_so_far)}", _meetings[0].for_watchdog)
    watchdog = Watchdog(store, seat.rank, seat.world_size, timeout, conclude, stop_file)
    if seat.world_size > 1 or torch.distributed.is_initialized():
        distributed.connect(_meetings[0].for_groups, seat.rank, seat.world_size, device)
    if seat.by_srun and device.type == "cuda":
        cards = distributed.from_all(str(torch.cuda.get_device_properties(device).uuid))
        if len(set(cards)) < len(cards):
            raise Refused(f"{len(cards)} tasks share {len(set(cards))} GPUs. Give each task a GPU.")
    watchdog.start()
    return watchdog


def _whereabouts(seat: Seat | None) -> str:
    step = f", at step {activity.current.step}," if activity.current.step else ""
    return f"Rank {seat.rank if seat else 0} on {socket.gethostname()}{step}"
