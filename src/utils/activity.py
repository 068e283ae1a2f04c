"""What this rank is doing. The main thread writes it; the watchdog and the summary read it."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path


@dataclass
class Activity:
    step: int = 0  # the training step under way
    batches: int = 0  # evaluation batches done, as a sign of life
    slow_work: str = ""  # work that is only slow, and may outlast trainer.timeout
    alone: bool = False  # only this rank does that work
    setting_up: str = ""  # a part of the start-up in which the ranks wait for one another
    stacks: Path | None = None  # a shared folder, where a frozen rank leaves its stack
    timing: str = ""  # the entry of `seconds` that the clock now runs for
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))


# Global, so that the engine and the loaders can mark their work without being handed an object,
# and the watchdog's thread can read it while the main thread is blocked. Each job resets it.
current = Activity()


def reset() -> None:
    vars(current).update(vars(Activity()))


@contextmanager
def slow(work: str, *, alone: bool = False) -> Iterator[None]:
    """The other ranks wait for this without a limit, as long as this process is alive."""
    before = current.slow_work, current.alone
    current.slow_work, current.alone = work, alone
    try:
        yield
    finally:
        current.slow_work, current.alone = before


@contextmanager
def watched(setting_up: str) -> Iterator[None]:
    """Goes around collectives at start-up. The timeout applies, even in the middle of slow work."""
    before = current.slow_work
    current.slow_work, current.setting_up = "", setting_up
    try:
        yield
    finally:
        current.slow_work, current.setting_up = before, ""


@contextmanager
def timed(name: str) -> Iterator[None]:
    """Adds to `seconds`. Inside another `timed` block, the time counts for that one."""
    if current.timing:
        yield
        return
    start, current.timing = time.perf_counter(), name
    try:
        yield
    finally:
        current.seconds[name] += time.perf_counter() - start
        current.timing = ""
