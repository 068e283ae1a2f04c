"""A thread on every rank that spreads stops and failures, and notices dead and stuck ranks.

It talks through torch's store, which still works while a collective is blocked.
"""

import faulthandler
import json
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn, TextIO

from torch.distributed import Store

from . import activity, distributed, hangs, signals
from .errors import Ending, Interrupted, RunFailed, exit_status, own_frames, pack, unpack
from .logging.console import warn

BEAT = 0.2  # seconds between two looks
GRACE = 1.0  # for the main thread to come out by itself, once the job has an ending
FAREWELL = 4.0  # the longest that a rank waits for the others to close their files

_LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer|DistNetworkError")

Conclude = Callable[[Ending, bool], None]  # gets the agreed ending, and whether it arose here


class Watchdog:
    def __init__(
        self, store: Store, rank: int, world_size: int, timeout: float, conclude: Conclude
    ) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self.timeout, self.conclude = timeout, conclude
        self.stop_file: Path | None = None  # the launcher writes a signal's number here
        self.beats = self.last_progress = 0  # time counts in beats, so a suspended job is no hang
        self.slow_beats = 0
        self.position: tuple = ()
        self.heard: dict[int, tuple[int, int]] = {}  # rank -> its beat, and ours when it changed
        self.frozen: set[int] = set()
        self.dump: TextIO | None = None
        self.done, self.ending_lock = threading.Event(), threading.Lock()
        self.thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        self._post_status()
        statuses = self._statuses()
        self.hosts = [status["host"] for status in statuses]
        own = statuses[self.rank]
        self.siblings = {
            rank: status["pid"]
            for rank, status in enumerate(statuses)
            if (status["host"], status["parent"]) == (own["host"], own["parent"])
            if rank != self.rank and _alive(status["pid"])
        }
        self.thread.start()

    def stop(self) -> None:
        self.done.set()
        self.thread.join()
        self._disarm()

    def settle(self, ending: Ending) -> Ending:
        """Offers this rank's ending, and concludes with the job's: the first one offered."""
        self.ending_lock.acquire()  # if the watchdog has it, this process is about to end
        self.done.set()
        if isinstance(ending, RunFailed) and _LOST.search(str(ending)):
            time.sleep(GRACE)  # an echo of another rank's death, which its own node can name
            ending = RunFailed(
                f"Rank {self.rank} lost its connection to another rank at step "
                f"{activity.current.step}. That rank or its node has died: see its log.",
                ending.details,
            )
        return self._conclude(*self._offer(self._dead_sibling() or ending))

    def _watch(self) -> None:
        while not self.done.wait(BEAT):
            try:
                ending = self._look()
            except RuntimeError:  # the store is gone
                ending = RunFailed(
                    f"Rank {self.rank} lost its connection to rank 0's node, {self.hosts[0]}, "
                    f"at step {activity.current.step}."
                )
            if ending is not None:
                offered = self._offer(ending)
                if not self.done.wait(GRACE) and self.ending_lock.acquire(blocking=False):
                    self._abort(*offered)
                return

    def _look(self) -> Ending | None:
        self._post_status()
        if self.store.check(["ending"]):
            return unpack(json.loads(self.store.get("ending")))
        if dead := self._dead_sibling():
            return dead
        self._spread_stop()
        if signals.stop.number and not signals.stop.deferred:
            return Interrupted(signals.stop.number)
        if (self.beats - self.last_progress) * BEAT < min(1.0, self.timeout):
            return None
        statuses = self._statuses()
        if all(max(status["silence"], status["stalled"]) >= self.timeout for status in statuses):
            return hangs.report(statuses, self.timeout)
        return None

    def _post_status(self) -> None:
        self.beats += 1
        now, entered = activity.current, distributed.collectives_entered()
        position = (now.step, now.batches, *entered)
        if position != self.position or now.slow_work or self.world_size == 1:
            self.position, self.last_progress = position, self.beats
        self.slow_beats = self.slow_beats + 1 if now.slow_work else 0
        if self.slow_beats == int(self.timeout / BEAT) + 1 and self.world_size > 1:
            warn(f"Rank {self.rank} is still {now.slow_work}. The other ranks wait for it.")
        stalled = (self.beats - self.last_progress) * BEAT
        status = {
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "parent": os.getppid(),
            "beat": self.beats,
            "step": now.step,
            "entered": entered,
            "stalled": stalled,
            "dump": self._arm(now.stacks),
        }
        if stalled >= self.timeout / 2:
            stack = traceback.extract_stack(
                sys._current_frames()[threading.main_thread().ident or 0]
            )
            status |= {"frames": own_frames(stack), "stack": "".join(stack.format())}
        self.store.set(f"status/{self.rank}", json.dumps(status))

    def _arm(self, folder: Path | None) -> str | None:
        """If C code keeps the GIL, this thread stops too, and faulthandler writes the stack."""
        if folder is None or self.world_size == 1:
            return None
        with suppress(OSError):
            self.dump = self.dump or (folder / f"rank-{self.rank}.txt").open("w")
            faulthandler.dump_traceback_later(max(self.timeout / 2, 2 * BEAT), file=self.dump)
        return self.dump.name if self.dump else None

    def _disarm(self) -> None:
        if self.dump is not None:
            faulthandler.cancel_dump_traceback_later()
            self.dump.close()

    def _statuses(self) -> list[dict[str, Any]]:
        keys = [f"status/{rank}" for rank in range(self.world_size)]
        statuses = [json.loads(status) for status in self.store.multi_get(keys)]
        for rank, status in enumerate(statuses):
            if self.heard.get(rank, (None,))[0] != status["beat"]:
                self.heard[rank] = status["beat"], self.beats
            status["silence"] = (self.beats - self.heard[rank][1]) * BEAT
        self.frozen = {
            r for r, status in enumerate(statuses) if status["silence"] > self.timeout / 2
        }
        return statuses

    def _spread_stop(self) -> None:
        if self.stop_file is not None and self.stop_file.exists():
            signals.stop.number = signals.stop.number or int(self.stop_file.read_text())
        if signals.stop.number:
            self.store.set("stop", str(signals.stop.number))
        elif self.store.check(["stop"]):
            signals.stop.number = int(self.store.get("stop"))

    def _dead_sibling(self) -> RunFailed | None:
        for rank, pid in self.siblings.items():
            if not _alive(pid):
                return RunFailed(
                    f"Rank {rank} on {self.hosts[rank]} died near step {activity.current.step} "
                    "with no Python error: it was killed (out of memory?) or crashed in C code."
                )
        return None

    def _offer(self, ending: Ending) -> tuple[Ending, bool]:
        offer = json.dumps(pack(ending) | {"rank": self.rank})
        try:
            first = self.store.compare_set("ending", "", offer).decode()
        except RuntimeError:  # with the store gone, each node speaks for itself
            return ending, self.rank < min(self.siblings, default=self.world_size)
        packed = json.loads(first)
        return ending if first == offer else unpack(packed), packed["rank"] == self.rank

    def _conclude(self, ending: Ending, arose_here: bool) -> Ending:
        self.conclude(ending, arose_here)
        # A launcher kills all ranks when the first one exits, so leave together.
        deadline = time.monotonic() + FAREWELL
        with suppress(RuntimeError):
            left = self.store.add("left", 1)
            while left < self.world_size and time.monotonic() < deadline:
                time.sleep(0.05)
                left = self.store.add("left", 0)
            time.sleep(0.1 if self.rank == 0 else 0)  # the store may live in this process
        self._disarm()
        return ending

    def _abort(self, ending: Ending, arose_here: bool) -> NoReturn:
        """The main thread is blocked, and only the end of the process frees it."""
        try:
            self._conclude(ending, arose_here)
            # A frozen rank cannot end itself, and the launcher would wait half a minute for it.
            for rank in self.frozen & self.siblings.keys():
                os.kill(self.siblings[rank], signal.SIGKILL)
        finally:
            os._exit(exit_status(ending))


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
