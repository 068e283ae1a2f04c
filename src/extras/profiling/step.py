"""Runs torch's profiler over ten steps."""

import time
from pathlib import Path

from torch import profiler

from ...engine.data import Batch
from ...engine.step import TrainStep
from ...runner.config import Config
from ...utils import activity, distributed
from ...utils.logging.console import say, short

TRACED_STEPS = 10


class ProfiledStep(TrainStep):
    config: Config
    tracer: profiler.profile | None = None

    def __call__(self, batches: list[Batch], steps_done: int) -> None:
        if self.tracer is None:
            self.folder = Path(self.config["run_dir"], "profile")
            self.tracer = _tracer(self.folder, self.learner.total - steps_done)
            self.tracer.start()
            self.started = time.perf_counter() - activity.current.seconds["data"]
        super().__call__(batches, steps_done)
        self.tracer.step()

    def close(self) -> None:
        super().close()
        if self.tracer is not None:
            seconds = activity.current.seconds
            training = (
                time.perf_counter() - self.started - seconds["validation"] - seconds["saving"]
            )
            self.tracer.stop()
            say(f"{seconds['data'] / training:.1%} of the training time was spent waiting for data")
            say(f"The profiler's trace is in {short(self.folder)}")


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
