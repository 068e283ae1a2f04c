"""Takes a batch to the device, whatever holds its tensors."""

import inspect
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..engine import kernels
from ..utils import activity, devices
from ..utils.trees import tree_map

STEPS_AHEAD = 3


def on_device(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    if device.type == "cpu":
        return batches
    if devices.has_streams(device):
        return _copied_ahead(batches, device)
    return (_map_movable(batch, lambda item: _moved(item, device)) for batch in batches)


def _copied_ahead(batches: Iterator[Any], device: torch.device) -> Iterator[Any]:
    """Copies on a stream of its own, so a batch travels while the step before it still runs."""
    gpu, side = devices.module(device), _copy_stream(device)
    queued: deque[Any] = deque()  # an event for each step
    for batch in batches:
        main = gpu.current_stream(device)

        def move(item: Any, main: Any = main) -> Any:
            # `record_stream` needs a dense tensor, so all else is copied on the main stream.
            if not isinstance(item, Tensor) or item.layout != torch.strided:
                return _moved(item, device)
            kernels.note_shape(item)
            with gpu.stream(side):
                moved = devices.fit_for(device, item).to(device, non_blocking=True)
            moved.record_stream(main)
            return moved

        moved = _map_movable(batch, move)
        main.wait_stream(side)
        yield moved
        # Left unchecked, the host would fill the GPU with batches. This waits for an older step.
        queued.append(main.record_event())
        if len(queued) > STEPS_AHEAD:
            start = time.perf_counter()
            queued.popleft().synchronize()
            if not activity.current.timing:  # the loop has taken this for a wait for data
                activity.current.seconds["data"] -= time.perf_counter() - start


@cache
def _copy_stream(device: torch.device) -> Any:
    """Only one: the allocator keeps memory for each stream, so new ones would pile it up."""
    return devices.module(device).Stream(device)


def _map_movable(item: Any, move: Callable[[Any], Any]) -> Any:
    """Applies `move` to tensors, and to all else that has a `to` method, in any container."""
    # Its own `to` knows best: a PackedSequence moves only a part of itself.
    return tree_map(lambda _, each: move(each) if _can_move(each) else each, item, _can_move)


def _can_move(item: Any) -> bool:
    return callable(getattr(type(item), "to", None))


def _moved(item: Any, device: torch.device) -> Any:
    if isinstance(item, Tensor):
        return devices.fit_for(device, item).to(device)
    # Apple's GPU would read the source later, when that may have been freed.
    is_safe = devices.has_streams(device) and _takes_non_blocking(type(item).to)
    options = {"non_blocking": True} if is_safe else {}
    moved = item.to(device, **options)
    return item if moved is None else moved  # some move themselves in place


@cache
def _takes_non_blocking(to: Callable) -> bool:
    return inspect.isfunction(to) and "non_blocking" in inspect.signature(to).parameters
