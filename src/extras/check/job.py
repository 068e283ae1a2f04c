"""The checks, as every rank runs them."""

import platform
import shutil
import socket
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from ... import extras
from ...engine import kernels
from ...engine.checkpoints import read_on_all_ranks
from ...engine.optimizers import can_have_graph
from ...runner.jobs.job import Job
from ...runner.jobs.run_lock import check_shared
from ...utils import activity, devices, distributed, files, signals
from ...utils.errors import Failure, Refused, RunFailed
from ...utils.logging.console import say, short
from ...utils.run_folder import LAST, RunFolder
from .probe import BALLAST_MIB, STEPS, Probe, Result

REPEATS = 5
TOLERANCE = 1e-5  # sums in another order round differently
SLOW_SAVE_SECONDS = 10.0
SLOW_NCCL_GB_PER_SECOND = 1.0  # of bus bandwidth: about what 10 Gbit Ethernet gives


class CheckJob(Job):
    """Every rank comes to the same verdicts, and rank 0 prints them."""

    remove_folder: Callable[[], None] | None = None  # on rank 0, once it has made one

    def run(self) -> None:
        self.failures = 0
        kernels.settle_fp32(self.device)
        with signals.interruptible():
            self._list_machines()
            self._time_all_reduce()
            if self._open_folder():
                probe = Probe(self.config, self.device)
                unbroken = self._compare_with_one_process(probe)
                self._save_and_resume(probe, unbroken)
                self._compare_graph(probe, unbroken)
            distributed.barrier()
            self._tidy()
        if self.failures:
            raise RunFailed(f"{self.failures} of the checks failed.")
        say("All checks passed.")

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        self._tidy()

    def _verdict(self, passed: bool, finding: str, advice: str) -> None:
        self.failures += not passed
        say(f"pass  {finding}" if passed else f"FAIL  {finding}\n      Try: {advice}")

    def _list_machines(self) -> None:
        place = f"host {socket.gethostname()}  device {self.device}"
        versions = f"Python {platform.python_version()}, torch {torch.__version__}"
        if self.device.type == "cuda":
            card = torch.cuda.get_device_properties(self.device)
            place += f" ({card.name}, {card.total_memory / 2**30:.0f} GiB)"
            nccl = ".".join(map(str, torch.cuda.nccl.version()))
            versions += f", CUDA {torch.version.cuda}, cuDNN {torch.backends.cudnn.version()}"
            versions += f", NCCL {nccl}"
        for rank, line in enumerate(distributed.all_gather_object(place)):
            say(f"rank {rank}  {line}")
        found = distributed.all_gather_object(versions)
        kinds = [f"{each} from rank {found.index(each)}" for each in dict.fromkeys(found)]
        finding = f"Every rank has {versions}." if len(kinds) == 1 else "; ".join(kinds)
        self._verdict(len(kinds) == 1, finding, "the same Python environment on every node.")

    def _time_all_reduce(self) -> None:
        ranks, cuda = distributed.world_size(), self.device.type == "cuda"
        if ranks == 1:
            say("skip  One rank, so there is no all-reduce to time. Set trainer.gpus=2 or more.")
            return
        backend, mebibytes = ("NCCL", 256) if cuda else ("gloo", 16)
        tensor, times, wrong = torch.empty(mebibytes * 2**18, device=self.device), [], False
        for _ in range(REPEATS + 1):
            tensor.fill_(1).sum().item()
            distributed.barrier()
            start = time.perf_counter()
            dist.all_reduce(tensor, group=distributed.groups.gradients)
            tensor[-1].item()
            times.append(time.perf_counter() - start)
            wrong |= bool((tensor != ranks).any())
        taken, corrupts = distributed.all_reduce_max([min(times), wrong])
        if corrupts:
            advice = "NCCL_P2P_DISABLE=1, or other nodes. Tell the site's staff."
            self._verdict(False, "An all-reduce of ones gave a wrong sum.", advice)
            return
        speed = tensor.nbytes / taken / 1e9
        bus = speed * 2 * (ranks - 1) / ranks
        self._verdict(
            not cuda or bus >= SLOW_NCCL_GB_PER_SECOND,
            f"All {ranks} ranks met. All-reduce of {mebibytes} MiB over {backend}: "
            f"{speed:.3g} GB/s (bus bandwidth {bus:.3g} GB/s).",
            "NCCL_DEBUG=INFO to see which network NCCL takes, and NCCL_SOCKET_IFNAME for a faster.",
        )

    def _open_folder(self) -> bool:
        def make() -> Path:
            path = Path(self.config["run_dir"])
            try:
                self.folder, self.remove_folder = path, files.make_folder(path)
            except OSError as error:
                raise Refused(f"{path} cannot be made: {error.strerror}.") from None
            return path

        try:
            self.folder = distributed.on_rank_zero("making a folder", make)
            check_shared(RunFolder(self.folder), self.trainer.timeout)
        except Refused as error:
            finding = str(error).partition(" Set run_dir")[0]
            self._verdict(False, finding, "a run_dir that all nodes share, and that you can write.")
            return False
        say(f"pass  Every rank sees {short(self.folder.parent)}.")
        return True

    def _compare_with_one_process(self, probe: Probe) -> Result:
        together = probe.train(self.folder / "unbroken")
        gap = _largest_gap(together, probe.train_alone())
        is_in_step = distributed.all_equal([together.weights.tolist(), together.val_loss])
        self._verdict(
            is_in_step and gap <= TOLERANCE,
            f"{STEPS} steps and a validation on all ranks differ from one process's by {gap:.1g}. "
            f"The ranks hold {'the same' if is_in_step else 'different'} weights and scores.",
            "one node at a time, to find a faulty card; and undo any edit in src/engine/.",
        )
        return together

    def _save_and_resume(self, probe: Probe, unbroken: Result) -> None:
        folder, before = self.folder / "resumed", activity.current.seconds["saving"]
        probe.train(folder, STEPS // 2)  # it saves once, at its end
        saved = read_on_all_ranks(RunFolder(folder).checkpoints / LAST, self.trainer.timeout)
        first = activity.current.seconds["saving"] - before
        # This save replaces the first, which is where a network file system may lag.
        resumed = probe.train(folder, saved=saved)
        second = activity.current.seconds["saving"] - before - first
        (taken,) = distributed.all_reduce_max([max(first, second)])
        self._verdict(
            taken <= SLOW_SAVE_SECONDS,
            f"A save of {BALLAST_MIB} MiB and its barrier take {taken:.2f} s.",
            "a run_dir on a faster file system, or a longer checkpoint.interval.",
        )
        gap = _largest_gap(resumed, unbroken)
        result = f"differs from the unbroken run by {gap:.1g}" if gap else "gives the same bits"
        self._verdict(
            gap == 0,
            f"A resume from that checkpoint {result}.",
            "trainer.deterministic=true, and NCCL_ALGO=Ring, which fixes the order of NCCL's sums.",
        )

    def _compare_graph(self, probe: Probe, eager: Result) -> None:
        if not can_have_graph(self.device):
            say(f"skip  There is no CUDA graph on a {devices.name(self.device)}.")
            return
        if "cuda_graph" not in extras.present():
            say("skip  This project has no extra for a CUDA graph.")
            return
        say("      Now the CUDA graph. If this hangs or crashes, keep trainer.cuda_graph=false.")
        graphed = probe.train(self.folder / "graph", cuda_graph=True)
        gap = _largest_gap(graphed, eager)
        (is_eager,) = distributed.all_reduce_max([not graphed.replays_graph])
        finding = f"The CUDA graph differs from the eager step by {gap:.1g}."
        if is_eager:
            finding = "The step could not be recorded as a CUDA graph."
        self._verdict(not is_eager and gap <= TOLERANCE, finding, "trainer.cuda_graph=false.")

    def _tidy(self) -> None:
        if self.remove_folder is not None:
            for name in ("unbroken", "resumed", "graph", ".live"):
                shutil.rmtree(self.folder / name, ignore_errors=True)
            self.remove_folder()


def _largest_gap(one: Result, other: Result) -> float:
    """Of any weight or of the validation loss, on any rank. NaN counts as infinite."""
    gaps = torch.cat([one.weights - other.weights, torch.tensor([one.val_loss - other.val_loss])])
    return distributed.all_reduce_max([gaps.abs().nan_to_num(float("inf")).max().item()])[0]
