"""Runs a DataLoader so that its workers outlive no one."""

import multiprocessing.connection
import os
import threading
import uuid
from collections.abc import Callable, Generator, Hashable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..engine.data import Plan
from ..utils import devices, host, signals
from ..utils.errors import as_failure, pack, unpack
from ..utils.torch_private import shut_down_workers
from ..utils.trees import is_no_plain_container, tree_map
from .moving import on_device

T = TypeVar("T")
INLINE_BYTES = 2**19  # a larger tensor travels faster through shared memory
Batches = Generator[Any, None, None]
_kept: ContextVar[dict[Hashable, Batches] | None] = ContextVar("kept", default=None)


def load(source: Dataset, requests: Iterable | None, plan: Plan, workers: int) -> Batches:
    """What `source` gives for each request, on the plan's device. It does its own batching."""
    if requests is not None and not workers and plan.device.type == "cpu":  # nothing to pin either
        yield from (_raise_if_failed(source[request]) for request in requests)
        return
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=requests,
        collate_fn=_packed if workers else _unchanged,
        num_workers=workers,
        pin_memory=devices.has_streams(plan.device),
        generator=torch.Generator(),  # or iter() would draw from the global one
        worker_init_fn=partial(_set_up_worker, os.getpid()),
        multiprocessing_context="fork" if workers else None,  # no dataset has to be picklable
    )
    others = set(multiprocessing.active_children())
    with signals.blocked():  # a signal to the whole group must not kill them before the save
        batches = iter(loader)
    started = set(multiprocessing.active_children()) - others
    try:
        yield from on_device(map(_raise_if_failed, batches), plan.device)
    finally:
        # torch waits 5 seconds for each worker that is stuck, and then sends SIGTERM, which they
        # do not see. A stopped job does not have that time.
        patience = threading.Timer(0.2 if signals.stop.number else 5, _kill, [started])
        if started:
            patience.start()
            shut_down_workers(batches)
            patience.cancel()
            _kill(started)
            for worker in started:
                worker.join()


def _kill(workers: Iterable[Any]) -> None:
    for worker in workers:
        worker.kill()


@contextmanager
def keeping_workers() -> Iterator[None]:
    """Inside, a validation set keeps its workers from one validation to the next."""
    kept: dict[Hashable, Batches] = {}
    token = _kept.set(kept)
    try:
        yield
    finally:
        _kept.reset(token)
        for batches in kept.values():
            batches.close()


def load_repeatedly(owner: Hashable, source: Dataset, requests: Sequence, plan: Plan) -> Batches:
    """Like `load`, for an `owner` who makes the same requests whenever it has the same plan."""
    kept, workers = _kept.get(), min(plan.num_workers, len(requests))
    if kept is None or not workers:
        yield from load(source, requests, plan, workers)
        return
    batches = kept.pop((owner, plan), None) or load(source, cycle(requests), plan, workers)
    with ExitStack() as if_cut_short:  # then the next pass would begin in the middle
        if_cut_short.callback(batches.close)
        yield from islice(batches, len(requests))
        if_cut_short.pop_all()
    kept[owner, plan] = batches


def peek(look: Callable[[], T], plan: Plan) -> T:
    """Calls `look` where samples will be read: in a worker, if the run has any.

    Many datasets open their file at the first read, so that each worker opens its own. If this
    process had made that read, all workers would inherit one file offset, and read wrong samples.
    """
    if plan.num_workers == 0:
        return look()
    (found,) = load(_Call(look), [0], plan, workers=1)
    return found


class _Call(Dataset):
    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function

    def __getitem__(self, _: int) -> Any:
        try:
            return self.function()
        except Exception as error:
            return LoadError(error, "Looking at the samples")


def _unchanged(item: Any) -> Any:
    return item


def _packed(item: Any) -> Any:
    """Small tensors skip shared memory, which costs the training process a handshake for each."""
    return tree_map(_inline_if_small, item, is_no_plain_container)


def _inline_if_small(_: str, tensor: Any) -> Any:
    with suppress(TypeError, RuntimeError):  # NumPy cannot hold every tensor
        if type(tensor) is Tensor and tensor.is_contiguous() and tensor.nbytes <= INLINE_BYTES:
            return _Inline(tensor.numpy())
    return tensor


@dataclass(frozen=True)
class _Inline:
    """Travels inside the worker's message, and arrives as a tensor."""

    array: np.ndarray

    def __reduce__(self) -> tuple:
        return torch.tensor, (self.array,)


def _set_up_worker(parent: int, _worker: int) -> None:
    signals.exit_with_parent(parent)
    # Large tensors travel through a socket. As a file in TMPDIR, a site's cleaner could delete it,
    # and a killed worker would leave it behind. Linux keeps a name that begins with \0 in memory.
    if host.is_linux():
        vars(multiprocessing.connection)["arbitrary_address"] = lambda _: f"\0loader-{uuid.uuid4()}"


class LoadError:
    """A worker's error, worded where it arose. torch would bury it in a traceback of its own."""

    def __init__(self, error: Exception, where: str, advice: str = "") -> None:
        self.packed = pack(as_failure(error, where))
        self.packed["message"] = f"{self.packed['message']}\n{advice}".rstrip()


def _raise_if_failed(item: Any) -> Any:
    if isinstance(item, LoadError):
        raise unpack(item.packed)
    return item
