"""A thread on every rank that spreads stops and failures, and notices dead and stuck ranks.

It talks through torch's store, which still works while a collective is blocked. Each rank posts a
`Heartbeat` there. The first failure that any rank offers becomes the failure of all, and if no rank
makes progress, `hang_report` works out which one the others are waiting for. A lone rank has a
watchdog too, with a store of its own.
"""

import json
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from torch.distributed import Store

from ...utils import activity, distributed, signals
from ...utils.errors import Failure, Interrupted, RunFailed, exit_status, own_frames, pack, unpack
from ...utils.logging import paused_terminal
from ...utils.logging.console import warn
from .hang_report import hang_report
from .heartbeat import BEAT, Heartbeat, Status
from .rendezvous import SHORTEST_WAIT

GRACE = 1.0  # for the main thread to come out by itself, once the job has a failure
EXIT_WAIT = 4.0  # the longest that a rank waits for the others to close their files
CUT_SECONDS = 3.0  # after a stop, for a loader or a validation to get anywhere
STOP_SECONDS = 15.0  # the same for all else. SLURM usually kills 30 s after its signal
# Seconds for work that is often long. SLURM's time limit comes 120 s after its signal.
LONG_WORK = {"callbacks": 100, "saving": math.inf, "closing": math.inf}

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
        launchers_signal: Callable[[], int],  # the stop signal that the launcher has had, or 0
        ends_a_lone_hang: bool,
    ) -> None:
        self.store, self.rank, self.world_size = store, rank, world_size
        self.timeout, self.conclude, self.launchers_signal = timeout, conclude, launchers_signal
        self.ends_a_hang = world_size > 1 or ends_a_lone_hang
        self.heartbeat = Heartbeat(store, rank, world_size, timeout)
        self.frozen: set[int] = set()  # ranks whose last heartbeat is old, and out of date
        self.beats_since_stop = 0
        self.noticed: tuple = ()  # the position at which this rank has said that it is slow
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
        self._spread_stop()
        self.thread.start()

    def stop(self) -> None:
        self.done.set()
        self.thread.join()
        self.heartbeat.close()

    def settle(self, failure: Failure) -> Failure:
        """Offers this rank's failure, and concludes with the job's: the first one offered."""
        self.failure_lock.acquire()  # if the watchdog has it, this process is about to end
        self.done.set()
        if (
            isinstance(failure, RunFailed)
            and distributed.connected()
            and _LOST.search(str(failure))
        ):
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
                self._end_with(*self._offer(failure))
                return

    def _end_with(self, failure: Failure, arose_here: bool) -> None:
        if self.done.is_set():  # the main thread is ending by itself, and must not be disturbed
            return
        grace = GRACE
        if self.world_size == 1:  # the process may be the user's own, so it gets every chance
            signals.raise_in_main_thread(failure)
            grace = EXIT_WAIT
            if hasattr(sys, "ps1"):  # a notebook
                return
        if not self.done.wait(grace) and self.failure_lock.acquire(blocking=False):
            self._abort(failure, arose_here)

    def _look(self) -> Failure | None:
        self.heartbeat.post()
        paused_terminal.catch_up()
        if self.store.check(["failure"]):
            return unpack(json.loads(self.store.get("failure")))
        if dead := self._dead_sibling():
            return dead
        self._spread_stop()
        if signals.stop.number and (ignored := self._press_for_stop()):
            return ignored
        return self._hang()

    def _hang(self) -> Failure | None:
        idle, work = self.heartbeat.idle, activity.current.slow_work
        if work or not self.ends_a_hang:
            if idle > self.timeout and self.noticed != self.heartbeat.position:
                self.noticed = self.heartbeat.position
                self._say_that_it_waits(work)
            return None
        if idle < min(1.0, self.timeout):
            return None
        statuses, limit = self.heartbeat.read_all(), self.timeout
        self.frozen = {rank for rank, each in enumerate(statuses) if each["silence"] > limit / 2}
        if any(each["setting_up"] for rank, each in enumerate(statuses) if rank not in self.frozen):
            limit = max(limit, SHORTEST_WAIT)
        if all(_stall(status, counts_slow_work=False) >= limit for status in statuses):
            return self._report(
                statuses, f"The ranks waited longer than trainer.timeout ({limit:g}s).", limit
            )
        return None

    def _say_that_it_waits(self, work: str) -> None:
        what = (
            f"is still {work}" if work else f"has made no progress at step {activity.current.step}"
        )
        who = "The other ranks wait for it" if self.world_size > 1 else "It is left to go on"
        stack = own_frames(self.heartbeat.stack()).rstrip()
        warn(
            f"Rank {self.rank} {what}, after {self.timeout:g}s. {who}. Its stack:\n{stack}",
            any_rank=True,
        )

    def _press_for_stop(self) -> Failure | None:
        """Usually the loop sees the stop within a second, and saves. This is for when it cannot."""
        if signals.stop.interruptible and self.world_size > 1:
            return Interrupted(signals.stop.number)
        self.beats_since_stop += 1
        waited = min(self.beats_since_stop * BEAT, self.heartbeat.idle)
        if signals.stop.can_leave == signals.DATA and self.store.check(["no data"]):
            signals.raise_in_main_thread(signals.CutShort())
        if waited < CUT_SECONDS:
            return None
        statuses = self.heartbeat.read_all()
        if signals.stop.can_leave == signals.EVALUATION:
            signals.raise_in_main_thread(signals.CutShort())
        # A rank that has its batch is already inside the step, and half a step cannot be saved.
        stalls = [_stall(status, counts_slow_work=True) for status in statuses]
        places = {(status["needs_data"], status["step"]) for status in statuses}
        if places == {(True, activity.current.step)} and min(stalls) >= CUT_SECONDS:
            self.store.set("no data", "")

        # A step that is only slow is waited for, and so are a callback and a save.
        patience = 3 * max(status["longest_pause"] for status in statuses)
        patience = max(patience, *(LONG_WORK.get(status["timing"], 0) for status in statuses))
        limit = max(STOP_SECONDS, min(patience, self.timeout))
        if min(waited, *stalls) < limit:
            return None
        return self._report(statuses, f"No rank has got anywhere for {limit:.0f}s.", limit)

    def _report(self, statuses: list[Status], headline: str, limit: float) -> Failure:
        self.frozen |= {rank for rank, each in enumerate(statuses) if each["silence"] > limit / 2}
        report = hang_report(statuses, headline, frozen_after=limit / 2)
        if signals.stop.number:
            return Interrupted(signals.stop.number, f"It ends without saving again. {report}")
        return report

    def _spread_stop(self) -> None:
        signals.look_for_signal()
        if number := self.launchers_signal():
            signals.stop.number = signals.stop.number or number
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
        if arose_here and isinstance(failure, Interrupted) and failure.details:
            warn(str(failure), any_rank=True)
        self.conclude(failure, arose_here)
        # A launcher kills all ranks when the first one exits, so leave together.
        deadline = time.monotonic() + EXIT_WAIT
        with suppress(RuntimeError):
            left = self.store.add("left", 1)
            while left < self.world_size and time.monotonic() < deadline:
                time.sleep(0.05)
                left = self.store.add("left", 0)
            if self.rank == 0 and self.world_size > 1:  # the store may live in this process
                time.sleep(0.1)
        self.heartbeat.close()
        return failure

    def _abort(self, failure: Failure, arose_here: bool) -> NoReturn:
        """The main thread is blocked, and only the end of the process frees it."""
        try:
            tidying = threading.Thread(target=self._conclude, args=(failure, arose_here))
            tidying.start()
            tidying.join(STOP_SECONDS)  # the file system may be what hangs
            # A frozen rank cannot end itself, and the launcher would wait half a minute for it.
            for rank in self.frozen & self.siblings.keys():
                os.kill(self.siblings[rank], signal.SIGKILL)
        finally:
            os._exit(exit_status(failure))


def _stall(status: Status, *, counts_slow_work: bool) -> float:
    """Seconds since that rank was last seen to get anywhere."""
    is_at_work = status["slow_work"] and not counts_slow_work
    return max(status["silence"], 0 if is_at_work else status["idle"])


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
