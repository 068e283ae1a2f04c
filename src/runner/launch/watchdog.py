"""A thread on every rank that spreads stops and failures, and notices dead and stuck ranks.

It talks through torch's store, which still works while a collective is blocked.
"""

import json
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from torch.distributed import Store

from ...utils import activity, signals
from ...utils.errors import Failure, Interrupted, RunFailed, exit_status, pack, unpack
from . import hangs
from .heartbeat import BEAT, Heartbeat

GRACE = 1.0  # for the main thread to come out by itself, once the job has a failure
FAREWELL = 4.0  # the longest that a rank waits for the others to close their files

_LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer|DistNetworkError")

Conclude = Callable[[Failure, bool], None]  # gets the agreed failure, and whether it arose here


class Watchdog:
    def __init__(
        self,
        store: Store,
        rank: int,
        world_size: int,
        timeout: float,
        conclude: Conclude,
        stop_file: Path | None,  # the launcher writes a signal's number here
    ) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self.timeout, self.conclude, self.stop_file = timeout, conclude, stop_file
        self.heartbeat = Heartbeat(store, rank, world_size, timeout)
        self.frozen: set[int] = set()
        self.done, self.failure_lock = threading.Event(), threading.Lock()
        self.thread = threading.Thread(target=self._watch, daemon=True)

    def start(self) -> None:
        self.heartbeat.post()
        statuses = self.heartbeat.read_all()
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
        self.heartbeat.close()

    def settle(self, failure: Failure) -> Failure:
        """Offers this rank's failure, and concludes with the job's: the first one offered."""
        self.failure_lock.acquire()  # if the watchdog has it, this process is about to end
        self.done.set()
        if isinstance(failure, RunFailed) and _LOST.search(str(failure)):
            time.sleep(GRACE)  # an echo of another rank's death, which its own node can name
            failure = RunFailed(
                f"Rank {self.rank} lost its connection to another rank at step "
                f"{activity.current.step}. That rank or its node has died: see its log.",
                failure.details,
            )
        return self._conclude(*self._offer(self._dead_sibling() or failure))

    def _watch(self) -> None:
        while not self.done.wait(BEAT):
            try:
                failure = self._look()
            except RuntimeError:  # the store is gone
                failure = RunFailed(
                    f"Rank {self.rank} lost its connection to rank 0's node, {self.hosts[0]}, "
                    f"at step {activity.current.step}."
                )
            if failure is not None:
                offered = self._offer(failure)
                if not self.done.wait(GRACE) and self.failure_lock.acquire(blocking=False):
                    self._abort(*offered)
                return

    def _look(self) -> Failure | None:
        self.heartbeat.post()
        if self.store.check(["failure"]):
            return unpack(json.loads(self.store.get("failure")))
        if dead := self._dead_sibling():
            return dead
        self._spread_stop()
        if signals.stop.number and not signals.stop.deferred:
            return Interrupted(signals.stop.number)
        if self.heartbeat.stalled < min(1.0, self.timeout):
            return None
        statuses = self.heartbeat.read_all()
        self.frozen = {r for r, each in enumerate(statuses) if each["silence"] > self.timeout / 2}
        if all(max(each["silence"], each["stalled"]) >= self.timeout for each in statuses):
            return hangs.report(statuses, self.timeout)
        return None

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

    def _offer(self, failure: Failure) -> tuple[Failure, bool]:
        offer = json.dumps(pack(failure) | {"rank": self.rank})
        try:
            first = self.store.compare_set("failure", "", offer).decode()
        except RuntimeError:  # with the store gone, each node speaks for itself
            return failure, self.rank < min(self.siblings, default=self.world_size)
        packed = json.loads(first)
        return failure if first == offer else unpack(packed), packed["rank"] == self.rank

    def _conclude(self, failure: Failure, arose_here: bool) -> Failure:
        self.conclude(failure, arose_here)
        # A launcher kills all ranks when the first one exits, so leave together.
        deadline = time.monotonic() + FAREWELL
        with suppress(RuntimeError):
            left = self.store.add("left", 1)
            while left < self.world_size and time.monotonic() < deadline:
                time.sleep(0.05)
                left = self.store.add("left", 0)
            time.sleep(0.1 if self.rank == 0 else 0)  # the store may live in this process
        self.heartbeat.close()
        return failure

    def _abort(self, failure: Failure, arose_here: bool) -> NoReturn:
        """The main thread is blocked, and only the end of the process frees it."""
        try:
            self._conclude(failure, arose_here)
            # A frozen rank cannot end itself, and the launcher would wait half a minute for it.
            for rank in self.frozen & self.siblings.keys():
                os.kill(self.siblings[rank], signal.SIGKILL)
        finally:
            os._exit(exit_status(failure))


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
