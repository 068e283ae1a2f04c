"""Each rank's sign of life: where it is, and for how long it has not moved."""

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

from ...utils import activity, distributed
from ...utils.errors import own_frames
from ...utils.logging.console import warn

BEAT = 0.2  # seconds between two posts

Status = dict[str, Any]


class Heartbeat:
    """Time counts in beats, so that a suspended job is no hang."""

    def __init__(self, store: Store, rank: int, world_size: int, timeout: float) -> None:
        self.store, self.rank, self.world_size, self.timeout = store, rank, world_size, timeout
        self.beats = self.last_progress = self.slow_beats = 0
        self.position: tuple = ()
        self.heard: dict[int, tuple[int, int]] = {}  # rank -> its beat, and ours when it changed
        self.dump: TextIO | None = None

    @property
    def stalled(self) -> float:
        """Seconds since this rank last got anywhere."""
        return (self.beats - self.last_progress) * BEAT

    def post(self) -> None:
        self.beats += 1
        now, entered = activity.current, distributed.collectives_entered()
        position = (now.step, now.batches, *entered)
        if position != self.position or now.slow_work or self.world_size == 1:
            self.position, self.last_progress = position, self.beats
        self.slow_beats = self.slow_beats + 1 if now.slow_work else 0
        if self.slow_beats == int(self.timeout / BEAT) + 1 and self.world_size > 1:
            notice = f"Rank {self.rank} is still {now.slow_work}. The other ranks wait for it."
            warn(notice, any_rank=True)
        status = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "parent": os.getppid(),
            "beat": self.beats,
            "step": now.step,
            "entered": entered,
            "stalled": self.stalled,
            "dump": self._arm(now.stacks),
        }
        if self.stalled >= self.timeout / 2:
            main_frame = sys._current_frames()[threading.main_thread().ident or 0]
            stack = traceback.extract_stack(main_frame)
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
