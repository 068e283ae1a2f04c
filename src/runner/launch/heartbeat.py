"""A rank's sign of life. Time counts in beats, so that a suspended job is no hang."""

import faulthandler
import json
import os
import socket
import sys
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from torch.distributed import Store

from ...utils import activity, distributed, signals
from ...utils.errors import own_frames

BEAT = 0.2  # seconds between two heartbeats

Status = dict[str, Any]  # one heartbeat of one rank


class Heartbeat:
    def __init__(self, store: Store, rank: int, world_size: int, timeout: float) -> None:
        self.store, self.rank, self.world_size, self.timeout = store, rank, world_size, timeout
        self.job_thread = threading.get_ident()
        self.beats = self.last_move = self.first_step = 0
        self.position: tuple = (0, "")
        self.longest_pause = 0.0  # that has ended, in any step but the first
        self.heard: dict[int, tuple[int, int]] = {}  # rank -> its beat, and ours when it changed
        self.dump: TextIO | None = None

    @property
    def idle(self) -> float:
        """Seconds since this rank last got anywhere."""
        return (self.beats - self.last_move) * BEAT

    def stack(self) -> traceback.StackSummary:
        return traceback.extract_stack(sys._current_frames()[self.job_thread])

    def post(self) -> None:
        self.beats += 1
        now, entered = activity.current, distributed.collectives_entered()
        position = (now.step, now.slow_work, now.setting_up, now.batches, *entered)
        if position != self.position:
            step, slow_work, *_ = self.position
            self.first_step = self.first_step or now.step
            if step > self.first_step and not slow_work:
                self.longest_pause = max(self.longest_pause, self.idle)
            self.position, self.last_move = position, self.beats
        status = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "parent": os.getppid(),
            "beat": self.beats,
            "step": now.step,
            "entered": entered,
            "idle": self.idle,
            "longest_pause": self.longest_pause,
            "slow_work": now.slow_work,
            "setting_up": now.setting_up,
            "timing": now.timing,
            "needs_data": signals.stop.can_leave == signals.DATA,
            "dump": self._arm(now.stacks),
        }
        if self.idle >= self.timeout / 2 or (signals.stop.number and self.idle):
            stack = self.stack()
            status |= {"frames": own_frames(stack), "stack": "".join(stack.format())}
        self.store.set(f"status/{self.rank}", json.dumps(status))

    def read_all(self) -> list[Status]:
        """Every rank's last post, with the seconds of its silence since."""
        keys = [f"status/{rank}" for rank in range(self.world_size)]
        statuses = [json.loads(status) for status in self.store.multi_get(keys)]
        for rank, status in enumerate(statuses):
            if self.heard.get(rank, (None,))[0] != status["beat"]:
                self.heard[rank] = status["beat"], self.beats
            status["silence"] = (self.beats - self.heard[rank][1]) * BEAT
        return statuses

    def close(self) -> None:
        if self.dump is not None:
            faulthandler.cancel_dump_traceback_later()
            self.dump.close()

    def _arm(self, folder: Path | None) -> str | None:
        """If C code keeps the GIL, this thread stops too, and faulthandler writes the stack."""
        if folder is None or self.world_size == 1:
            return None
        with suppress(OSError):
            self.dump = self.dump or (folder / f"rank-{self.rank}.txt").open("w")
            faulthandler.dump_traceback_later(max(self.timeout / 2, 2 * BEAT), file=self.dump)
        return self.dump.name if self.dump else None
