"""One progress bar on a terminal; plain lines anywhere else."""

import time
from collections import deque
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

from ..metric_names import is_validation, split_of
from .console import number, say
from .logger import BuiltInLogger, Numbers
from .progress_bar import ProgressBar

LINE_SECONDS = 5  # between plain lines, so that a fast run does not flood its log


class Terminal(BuiltInLogger):
    def __init__(self, step: int, total: int, batch_size: int) -> None:
        self.total, self.batch_size = total, batch_size
        self.recent = deque([(time.monotonic(), step)], maxlen=20)
        self.losses = ""
        self.last_line = -float("inf")
        self.bar = ProgressBar(step, total)

    def log_numbers(self, step: int, values: Numbers) -> None:
        losses = {k: v for k, v in values.items() if k.startswith("train/") and k.endswith("loss")}
        self.losses = _listed(losses).replace("train/", "") or self.losses
        if splits := dict.fromkeys(split_of(name) for name in values if is_validation(name)):
            start = f"step {step}/{self.total}  {self.losses}"
            for split in splits:  # a line for each validation set
                scores = {k: v for k, v in values.items() if split_of(k) == split}
                scores.pop(f"{split}/samples", None)
                say(f"{start}  {_listed(scores)}")
                start = " " * len(start)
        elif not self.bar.is_visible and time.monotonic() - self.last_line >= LINE_SECONDS:
            self.last_line = time.monotonic()
            say(f"step {step}/{self.total}  {self._status(step)}")

    def progress(self, step: int) -> None:
        if time.monotonic() - self.recent[-1][0] < 0.25:
            return
        self.recent.append((time.monotonic(), step))
        self.bar.show(step, self._status(step))

    def _status(self, step: int) -> str:
        then, step_then = self.recent[0]
        speed = max(step - step_then, 1) / (time.monotonic() - then)
        left = timedelta(seconds=round((self.total - step) / speed))
        return f"{self.losses}  {speed * self.batch_size:,.0f} samples/s  {left} left".strip()

    def close(self, summary: Mapping[str, Any]) -> None:
        self.bar.close()


def _listed(values: Numbers) -> str:
    return "  ".join(f"{name} {number(value)}" for name, value in values.items())
