"""Where a launch's time goes, and which rank is the slowest: for speed.jsonl and the summary."""

import time
from collections import Counter
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from ...engine import precision
from ...engine.data import Batch, close
from ...engine.state import State
from ...engine.step import TrainStep
from ...utils import activity, devices, distributed, host, signals
from ...utils.logging.logger import Loggers
from ..build import Components
from .peaks import peak_flops

PARTS = ("data", "validation", "saving", "waiting", "logging")  # of `activity.current.seconds`
Readings = tuple[int, np.ndarray]  # a step, and a row from `_read` for each rank


class Speedometer:
    """Every rank makes the same calls. Their readings travel while the next steps run."""

    def __init__(self, built: Components, loggers: Loggers) -> None:
        plan, step = built.plan, built.state.step
        self.plan, self.every, self.loggers = plan, built.trainer.log_every, loggers
        self.tokens_per_sample = built.data.info.get("tokens_per_sample")
        self.flops_per_token = getattr(built.task, "flops_per_token", None)
        self.peak_flops = None  # of one card
        self.gpu = devices.module(plan.device) if devices.has_streams(plan.device) else None
        if self.gpu and precision.name(built.trainer, plan.device) != "fp32":
            self.peak_flops = peak_flops(devices.name(plan.device))
        self.hosts = distributed.hosts()
        activity.current.seconds.clear()
        if self.gpu:
            self.gpu.reset_peak_memory_stats(plan.device)
        self.started = time.perf_counter()
        self.first = self.previous = (step, np.zeros((plan.world_size, len(PARTS) + 3)))
        self.under_way: tuple[int, Any] | None = None
        is_plain = type(built.train_step) is TrainStep
        self.watches_gpu = is_plain and plan.world_size == 1
        self.gpu_was_idle: Counter[bool] = Counter()  # at the ends of the steps

    def after_step(self, step: int) -> None:
        if self.gpu and self.watches_gpu and step % self.every:  # a logged line has waited for it
            self.gpu_was_idle[self.gpu.current_stream().query()] += 1
        if step % self.every == 0:
            self._log_what_has_arrived()  # the ranks have met since it was sent
            self.under_way = step, distributed.start_all_gather(self._read())

    def finish(self, step: int) -> dict[str, Any]:
        """The summary's entries, for the whole launch."""
        self._log_what_has_arrived()
        own = self._read()
        self.under_way = step, distributed.start_all_gather(own)
        self._log_what_has_arrived()
        wall, data, validation, saving = own[:4]
        seconds = {"training": wall - validation - saving, "data": data}  # data is within training
        seconds |= {"validation": validation, "saving": saving}
        bound = {"bound_by_launches": True} if self.is_bound_by_launches() else {}
        return {
            "seconds": {name: round(value, 3) for name, value in seconds.items()},
            "speed": self._between(self.first, self.previous) | bound,
        }

    def is_bound_by_launches(self) -> bool:
        """Whether the GPU is through with a step as soon as Python is, and not for lack of data."""
        steps, wall = self.gpu_was_idle.total(), time.perf_counter() - self.started
        has_data = activity.current.seconds["data"] < 0.3 * wall
        return steps >= 100 and self.gpu_was_idle[True] > 0.8 * steps and has_data

    def _read(self) -> list[float]:
        device, seconds = self.plan.device, activity.current.seconds
        on_host = host.peak_memory()
        on_gpu = self.gpu.max_memory_allocated(device) if self.gpu else 0
        return [time.perf_counter() - self.started, *(seconds[p] for p in PARTS), on_host, on_gpu]

    def _log_what_has_arrived(self) -> None:
        if self.under_way is not None:
            (step, collect), self.under_way = self.under_way, None
            latest = step, np.array(collect())
            if self.plan.rank == 0 and step > self.previous[0]:
                self.loggers.log_speed(step, self._between(self.previous, latest))
            self.previous = latest

    def _between(self, start: Readings, end: Readings) -> dict[str, Any]:
        wall, data, validation, saving, waiting, logging, *_ = (end[1] - start[1]).T
        on_host, on_gpu = end[1].max(0)[-2:] / 2**30
        values = {
            "samples_per_second": (end[0] - start[0]) * self.plan.batch_size / wall[0],
            "data_share": (data / wall).max(),
            "validation_share": validation[0] / wall[0],
            "saving_share": saving[0] / wall[0],
            "peak_memory_gib": on_host,
        }
        if self.tokens_per_sample:
            values["tokens_per_second"] = values["samples_per_second"] * self.tokens_per_sample
            if self.flops_per_token and self.peak_flops:
                flops = values["tokens_per_second"] * self.flops_per_token
                values["mfu"] = flops / (self.peak_flops * len(wall))
        if on_gpu:
            values["peak_gpu_memory_gib"] = on_gpu
        speed: dict[str, Any] = {name: round(float(value), 4) for name, value in values.items()}
        if len(wall) > 1:
            # A step takes equally long on all ranks. They differ in how much of it they wait.
            working = wall - validation - saving - logging - waiting
            rank = int(working.argmax())
            usual = max(float(np.median(np.delete(working, rank))), 1e-9)
            speed |= {"slowest_rank": rank, "slowest_host": self.hosts[rank]}
            speed["slowest_by"] = round(float(working[rank]) / usual - 1, 4)
        return speed


def observed(
    batches: Iterator[list[Batch]], state: State, speedometer: Speedometer
) -> Generator[list[Batch], None, None]:
    """Passes the training batches on, and times the waits for them."""
    spent, stop = activity.current.seconds, signals.stop
    try:
        while True:
            start = time.perf_counter()
            try:  # `leaving_if_stuck`, written out, since this runs in every step
                stop.can_leave = signals.DATA
                batch = next(batches)
            finally:
                stop.can_leave = ""
            spent["data"] += time.perf_counter() - start
            yield batch
            speedometer.after_step(state.step)
    finally:
        close(batches)
