"""Checks a cluster: where each rank is, and how fast they add up a tensor."""

import socket
import time

import torch
import torch.distributed as dist

from ...utils import activity, distributed, signals
from ...utils.errors import RunFailed
from ...utils.logging.console import say
from .job import Job

REPEATS = 5


class CheckJob(Job):
    def run(self) -> None:
        with signals.interruptible():
            self._check()

    def _check(self) -> None:
        cuda = self.device.type == "cuda"
        name = f" ({torch.cuda.get_device_name(self.device)})" if cuda else ""
        place = f"host {socket.gethostname()}  device {self.device}{name}"
        for rank, line in enumerate(distributed.all_gather_object(place)):
            say(f"rank {rank}  {line}")
        ranks = distributed.world_size()
        if ranks == 1:
            say("One rank, so there is no all-reduce to time. Set trainer.gpus=2 or more.")
            return
        backend, mebibytes = ("NCCL", 256) if cuda else ("gloo", 16)
        tensor = torch.empty(mebibytes * 2**18, device=self.device)
        taken = min(self._time_all_reduce(tensor, ranks) for _ in range(REPEATS + 1))
        speed = tensor.nbytes / max(distributed.all_gather_object(taken)) / 1e9
        say(
            f"All {ranks} ranks met. All-reduce of {mebibytes} MiB over {backend}: "
            f"{speed:.3g} GB/s (bus bandwidth {speed * 2 * (ranks - 1) / ranks:.3g} GB/s)."
        )

    def _time_all_reduce(self, tensor: torch.Tensor, ranks: int) -> float:
        tensor.fill_(1).sum().item()
        distributed.barrier()
        start = time.perf_counter()
        dist.all_reduce(tensor, group=distributed.groups.gradients)
        last = tensor[-1].item()
        taken = time.perf_counter() - start
        activity.current.batches += 1
        if last != ranks:
            raise RunFailed(
                f"An all-reduce of ones gave {last}, not {ranks}: the link corrupts data."
            )
        return taken
