"""Watches the training batches go by: times the waits, and drives the profiler."""

import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

from torch import profiler

from ...engine.data import Batch
from ...utils import activity, distributed

TRACED_STEPS = 10


def observed(
    batches: Iterator[list[Batch]], traces: Path | None, steps: int
) -> Generator[list[Batch], None, None]:
    with ExitStack() as stack:
        stack.callback(getattr(batches, "close", lambda: None))  # ends the loader's workers
        tracer = stack.enter_context(_tracer(traces, steps)) if traces else None
        spent = activity.current.seconds
        while True:
            start = time.perf_counter()
            batch = next(batches)
            spent["data"] += time.perf_counter() - start
            yield batch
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
