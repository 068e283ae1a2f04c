"""Runs a DataLoader so that its workers outlive no one, and copies its batches ahead."""

import multiprocessing
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ...engine.data import Plan
from ...utils import signals
from ...utils.errors import as_failure, pack, unpack
from ...utils.torch_private import shut_down_workers, tree_leaves, tree_map_only

STEPS_AHEAD = 3
INLINE_BYTES = 2**19  # a larger tensor travels faster through shared memory


def load(source: Dataset, requests: Iterable | None, plan: Plan, workers: int) -> Iterator[Any]:
    """What `source` gives for each request, on the plan's device. It does its own batching."""
    cuda = plan.device.type == "cuda"
    loader = DataLoader(
        source,
        batch_size=None,
        sampler=requests,
        collate_fn=_packed if workers else _unchanged,
        num_workers=workers,
        pin_memory=cuda,
        generator=torch.Generator(),  # or iter() would draw from the global one
        worker_init_fn=partial(_watch_parent, os.getpid()),
        multiprocessing_context="fork" if workers else None,  # no dataset has to be picklable
    )
    others = set(multiprocessing.active_children())
    with signals.blocked():  # a signal to the whole group must not kill them before the save
        batches = iter(loader)
    started = set(multiprocessing.active_children()) - others
    try:
        checked = map(_raise_if_failed, batches)
        yield from _copied_ahead(checked, plan.device) if cuda else checked
    finally:
        if started:
            shut_down_workers(batches)
        for worker in started:  # torch ends a stuck one with SIGTERM, which they do not see
            worker.kill()
            worker.join()


def _unchanged(item: Any) -> Any:
    return item


def _packed(item: Any) -> Any:
    """Small tensors skip shared memory, which costs the training process a handshake for each."""
    return tree_map_only(Tensor, _inline_if_small, item)


def _inline_if_small(tensor: Tensor) -> Any:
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


def _watch_parent(parent: int, _worker: int) -> None:
    signals.exit_with_parent(parent)


class LoadError:
    """A worker's error, worded where it arose. torch would bury it in a traceback of its own."""

    def __init__(self, error: Exception, where: str) -> None:
        self.packed = pack(as_failure(error, where))


def _raise_if_failed(item: Any) -> Any:
    if isinstance(item, LoadError):
        raise unpack(item.packed)
    return item


def _copied_ahead(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Copies on a stream of its own, so a batch travels while the step before it still runs."""
    side = torch.cuda.Stream(device)
    queued: deque[torch.cuda.Event] = deque()
    for batch in batches:
        with torch.cuda.stream(side):
            moved = tree_map_only(Tensor, lambda t: t.to(device, non_blocking=True), batch)
        main = torch.cuda.current_stream(device)
        main.wait_stream(side)
        for leaf in tree_leaves(moved):
            if isinstance(leaf, Tensor):
                leaf.record_stream(main)
        yield moved
        # Left unchecked, the host would fill the GPU with batches. This waits for an older step.
        queued.append(main.record_event())
        if len(queued) > STEPS_AHEAD:
            queued.popleft().synchronize()
