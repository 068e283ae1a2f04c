"""Measures how long a rank waits for the other ranks' gradients. The slowest rank waits least."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from . import activity


class GradientWait:
    """The wait begins when the first layer has its gradient, and ends with the backward pass."""

    def __init__(self, first_weight: nn.Parameter) -> None:
        self.weight, self.on_gpu = first_weight, first_weight.is_cuda
        self.queued: deque[tuple[Any, Any]] = deque()  # events that the GPU has yet to reach

    @contextmanager
    def measured(self) -> Iterator[None]:
        if not self.weight.requires_grad or (
            self.on_gpu and torch.cuda.is_current_stream_capturing()
        ):
            yield
            return
        starts: list[Any] = []
        with self.weight.register_post_accumulate_grad_hook(lambda _: starts.append(self._now())):
            yield
        seconds = activity.current.seconds
        if starts and self.on_gpu:
            self.queued.append((starts[-1], self._now()))
        elif starts:
            seconds["waiting"] += self._now() - starts[-1]
        while self.queued and all(event.query() for event in self.queued[0]):  # this does not wait
            start, end = self.queued.popleft()
            seconds["waiting"] += start.elapsed_time(end) / 1000

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.weight.device))
        return event
