"""Measures how long a rank waits for the other ranks' gradients. The slowest rank waits least."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from . import activity, devices


class GradientWait:
    """The wait begins when the first layer has its gradient, and ends with the backward pass."""

    def __init__(self, first_weight: nn.Parameter) -> None:
        self.weight, device = first_weight, first_weight.device
        self.gpu: Any = devices.module(device) if devices.has_streams(device) else None
        self.queued: deque[tuple[Any, Any]] = deque()  # events that the GPU has yet to reach

    @contextmanager
    def measured(self) -> Iterator[None]:
        if not self.weight.requires_grad or (self.gpu and self.gpu.is_current_stream_capturing()):
            yield
            return
        starts: list[Any] = []
        with self.weight.register_post_accumulate_grad_hook(lambda _: starts.append(self._now())):
            yield
        seconds = activity.current.seconds
        if starts and self.gpu:
            self.queued.append((starts[-1], self._now()))
        elif starts:
            seconds["waiting"] += self._now() - starts[-1]
        while self.queued and all(event.query() for event in self.queued[0]):  # this does not wait
            start, end = self.queued.popleft()
            seconds["waiting"] += start.elapsed_time(end) / 1000

    def _now(self) -> Any:
        if not self.gpu:
            return time.perf_counter()
        event = self.gpu.Event(enable_timing=True)
        event.record(self.gpu.current_stream(self.weight.device))
        return event
