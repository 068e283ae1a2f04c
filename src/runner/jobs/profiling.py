"""Watches the training batches go by: times the waits, and drives profiler and speedometer."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import profiler

from ...engine.data import Batch
from ...engine.state import State
from ...utils import activity, distributed, signals
from .speed import Speedometer

TRACED_STEPS = 10


def observed(
    batches: Iterator[list[Batch]], state: State, speedometer: Speedometer, traces: Path | None
) -> Generator[list[Batch], None, None]:
    with ExitStack() as stack:
        stack.callback(getattr(batches, "close", lambda: None))  # ends the loader's workers
        tracer = stack.enter_context(_tracer(traces, state.total - state.step)) if traces else None
        spent, stop = activity.current.seconds, signals.stop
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
            if tracer is not None:
                tracer.step()


def _tracer(folder: Path, steps: int) -> profiler.profile:
    folder.mkdir(exist_ok=True)
    trace = str(folder / f"rank-{distributed.rank()}.json")
    warmup = min(steps // 2, 15)  # the first steps are not typical
    return profiler.profile(
        schedule=profiler.schedule(wait=0, warmup=warmup, active=TRACED_STEPS, repeat=1),
        on_trace_ready=lambda done: done.export_chrome_trace(trace),
        record_shapes=True,
        acc_events=True,
    )
