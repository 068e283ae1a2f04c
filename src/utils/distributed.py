"""The collectives. Each does the right thing in a lone process too.

Three process groups keep three kinds of traffic apart, so that a task's stray collective waits,
and gets reported, instead of pairing up with one of ours: torch's default group is the task's,
`gradients` is DDP's, and `control` carries decisions over the CPU without touching the GPU.
"""

import gc
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from . import activity, devices, seeding, torch_private
from .errors import Refused, as_failure, pack, unpack

T = TypeVar("T")
NEVER = timedelta(days=7)  # the watchdog decides when a wait is too long, and says why


@dataclass
class _Groups:
    store: Any = None
    meetings: int = 0  # calls of `all_come_within`
    task: Any = None
    gradients: Any = None
    control: Any = None
    alone: bool = False  # in evaluation and rank-0 work, where no other rank keeps pace
    to_allow_gather: str = ""  # in a step whose batch comes in pieces: the setting that ends that
    gather_pieces: Callable[[Tensor], Tensor] | None = None  # there, while the loss runs
    gathers: int = 0  # calls of `gather` that communicated
    before_waiting: Callable[[], None] | None = None  # an extra may have its ranks talk first


# Global, as torch's own default group is: a task calls `gather` with no object of ours at hand.
# `connect` sets the groups once, and they serve every later run in this process.
groups = _Groups()


def connect(store: dist.Store, rank: int, world_size: int, device: torch.device) -> None:
    """Makes the groups, once in a process's life."""
    on_gpu, backend = devices.is_accelerator(device), dist.get_default_backend_for_device(device)
    with activity.watched("connecting over gloo"):
        if not dist.is_initialized():
            both = f"cpu:gloo,{device.type}:{backend}" if on_gpu else backend
            dist.init_process_group(
                both, store=store, rank=rank, world_size=world_size, timeout=NEVER
            )
        groups.store, groups.task = store, dist.group.WORLD
        groups.gradients = dist.new_group(backend=backend, timeout=NEVER)
        groups.control = dist.new_group(backend="gloo", timeout=NEVER)
    if on_gpu:
        with activity.watched("connecting over NCCL"):  # it does that at its first collective
            ones = torch.ones(1, device=device)
            dist.all_reduce(ones, group=groups.gradients)
            ones.item()


def disconnect(seconds: float) -> bool:
    """Ends the groups, and returns False if that takes too long. NCCL may never get through it."""
    groups.task = groups.gradients = groups.control = None
    if not dist.is_initialized():
        return True
    gc.collect()  # NCCL waits for every CUDA graph that has used it
    ending = threading.Thread(target=dist.destroy_process_group, daemon=True)
    ending.start()
    ending.join(seconds)
    return not ending.is_alive()


def connected() -> bool:
    return groups.control is not None


def rank() -> int:
    return group.rank() if (group := groups.task or dist.group.WORLD) else 0


def world_size() -> int:
    return group.size() if (group := groups.task or dist.group.WORLD) else 1


def collectives_entered() -> list[int]:
    """How many collectives this rank has entered: the task's, decisions, gradient syncs."""
    if not connected():
        return [0, 0, 0]
    all_groups = (groups.task, groups.control, groups.gradients)
    return [torch_private.collectives_entered(group) for group in all_groups]


def _about_to_wait() -> None:
    if groups.before_waiting:
        groups.before_waiting()


def _control() -> Any:
    """The group for a collective in which this rank waits for the others."""
    _about_to_wait()
    return groups.control


def barrier() -> None:
    all_reduce_max([0])


def all_reduce_max(values: Sequence[float]) -> list[float]:
    """Each value's maximum over the ranks."""
    if not connected():
        return list(values)
    tensor = torch.tensor(values, dtype=torch.float64)
    with activity.timed("waiting"):
        dist.all_reduce(tensor, dist.ReduceOp.MAX, _control())
    return tensor.tolist()


def all_come_within(seconds: float) -> bool:
    """A barrier that the others may never reach. Unlike a collective, it can be given up."""
    if not connected():
        return True
    _about_to_wait()
    groups.meetings += 1
    key, deadline = f"meeting/{groups.meetings}", time.monotonic() + seconds
    counter(key, add=1)
    while counter(key) < world_size() and time.monotonic() < deadline:
        time.sleep(0.01)
    return counter(key) == world_size()


def counter(name: str, add: int = 0) -> int:
    """A number that all ranks share. Any thread may read it or add to it, with no collective."""
    return groups.store.add(name, add) if connected() else 0


def all_equal(value: Any) -> bool:
    """Whether `value` prints the same on all ranks. It costs one small all-reduce."""
    mark = seeding.derive(repr(value)) % 2**52  # a float64 holds this exactly
    highest, negated_lowest = all_reduce_max([mark, -mark])
    return highest == -negated_lowest


def all_gather_object(value: T) -> list[T]:
    """Every rank's value, in rank order, on every rank."""
    values = [value] * world_size()
    if connected():
        with activity.timed("waiting"):
            dist.all_gather_object(values, value, _control())
    return values


def hosts() -> list[str]:
    """The name of every rank's machine, in rank order."""
    return all_gather_object(socket.gethostname())


def start_all_gather(numbers: list[float]) -> Callable[[], list[list[float]]]:
    """Sends the numbers in the background. The function that it returns gives every rank's."""
    if not connected():
        return lambda: [numbers]
    table = torch.zeros(world_size(), len(numbers), dtype=torch.float64)
    table[rank()] = torch.tensor(numbers, dtype=torch.float64)
    work = dist.all_reduce(table, group=groups.control, async_op=True)

    def collect() -> list[list[float]]:
        work.wait()
        return table.tolist()

    return collect


def gather_object(value: T) -> list[T]:
    """Every rank's value on rank 0; an empty list on the others."""
    values = [value] * world_size() if rank() == 0 else []
    if connected():
        dist.gather_object(value, values or None, dst=0, group=_control())
    return values


def on_rank_zero(work: str, function: Callable[[], T]) -> T:
    """Runs `function` on rank 0 alone. Every rank gets its result, or raises its failure."""
    outcome: list[Any] = [None, None]
    cause = None
    if rank() == 0:
        try:
            with activity.slow(work, alone=True), alone():
                outcome[0] = function()
        except Exception as error:
            failure = as_failure(error, f"Rank 0, {work},")
            outcome[1], cause = pack(failure), None if failure is error else error
    if connected():
        dist.broadcast_object_list(outcome, src=0, group=_control())
    if outcome[1]:
        raise unpack(outcome[1]) from cause
    return outcome[0]


def broadcast(tensors: Sequence[Tensor]) -> None:
    """Overwrites `tensors` with rank 0's."""
    if connected() and tensors:
        with activity.timed("waiting"):
            torch_private.broadcast_coalesced(groups.gradients, tensors)


@contextmanager
def alone() -> Iterator[None]:
    """Inside, `gather` does not communicate."""
    before, groups.alone = groups.alone, True
    try:
        yield
    finally:
        groups.alone = before


@contextmanager
def as_one_process() -> Iterator[None]:
    """Goes around the user's code, where no other rank keeps pace. torch has no default group.

    So a library that asks `is_initialized()` works alone, and any other collective fails at once.
    """
    before, dist.group.WORLD = dist.group.WORLD, None
    try:
        yield
    except ValueError as error:
        if before is not None and "process group has not been initialized" in str(error):
            error.add_note(
                "No other rank runs this code, so a collective would wait for ever. Take the call "
                "out: score() already gets the Rows of all ranks."
            )
        raise
    finally:
        dist.group.WORLD = before


@contextmanager
def refusing_gather(fix: str) -> Iterator[None]:
    """Goes around a step. If its batch comes in pieces, `fix` is the setting that ends that."""
    groups.to_allow_gather = fix
    try:
        yield
    finally:
        groups.to_allow_gather = ""


def gather(tensor: Tensor) -> Tensor:
    """All ranks' rows of `tensor`, in the order of the global batch. Differentiable.

    In `evaluate` it returns `tensor`: an evaluation batch is never split among ranks.
    """
    if groups.alone:
        return tensor
    if groups.gather_pieces:
        groups.gathers += 1
        return groups.gather_pieces(tensor)
    if groups.to_allow_gather:
        raise Refused(
            "This task calls gather() outside its loss, where it would see only some pieces of the "
            f"batch. Call it in the loss, or set {groups.to_allow_gather}."
        )
    if world_size() == 1:
        return tensor
    groups.gathers += 1
    return _Gather.apply(tensor)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        # all_gather needs tensors of one size, so the ranks share their sizes, and then pad.
        counts = torch.zeros(world_size(), dtype=torch.int64)
        counts[rank()] = len(tensor)
        with activity.timed("waiting"):
            _about_to_wait()
            dist.all_reduce(counts)
        sizes = counts.tolist()
        ctx.own = slice(sum(sizes[: rank()]), sum(sizes[: rank() + 1]))
        padded = tensor.new_zeros(max(sizes), *tensor.shape[1:])
        padded[: len(tensor)] = tensor
        whole = padded.new_empty(len(sizes) * len(padded), *padded.shape[1:])
        _about_to_wait()
        torch_private.all_gather_into(whole, padded)
        pieces = whole.unflatten(0, (len(sizes), len(padded)))
        return torch.cat([piece[:size] for piece, size in zip(pieces, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        if not total.is_cpu:  # NCCL may deadlock if DDP's group is still at work
            devices.module(total.device).synchronize(total.device)
        _about_to_wait()
        dist.all_reduce(total)  # every rank's loss depends on this rank's rows
        return total[ctx.own]
