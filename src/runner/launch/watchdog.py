"""A thread on every rank that spreads stops and failures, and notices dead and stuck ranks.

It talks through torch's store, which still works while a collective is blocked. Each rank posts a
`Heartbeat` there. The first failure that any rank offers becomes the failure of all, and if no rank
makes progress, `_hang_report` works out which one the others are waiting for.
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

from ...utils import activity, distributed, signals
from ...utils.errors import Failure, Interrupted, RunFailed, exit_status, own_frames, pack, unpack
from ...utils.logging.console import warn

BEAT = 0.2  # seconds between two heartbeats
GRACE = 1.0  # for the main thread to come out by itself, once the job has a failure
EXIT_WAIT = 4.0  # the longest that a rank waits for the others to close their files
LONE_COLLECTIVE_SECONDS = 3.0  # then a collective that only rank 0 has entered is reported

_LOST = re.compile(r"gloo/transport|Connection (closed|reset) by peer|DistNetworkError")

Status = dict[str, Any]  # one heartbeat of one rank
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
        self.beats_in_collective = 0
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
        if stray := self._collective_in_lone_work():
            return stray
        self._spread_stop()
        if signals.stop.number and signals.stop.interruptible:
            return Interrupted(signals.stop.number)
        if self.heartbeat.stalled < min(1.0, self.timeout):
            return None
        statuses = self.heartbeat.read_all()
        self.frozen = {r for r, each in enumerate(statuses) if each["silence"] > self.timeout / 2}
        if all(max(each["silence"], each["stalled"]) >= self.timeout for each in statuses):
            return _hang_report(statuses, self.timeout)
        return None

    def _collective_in_lone_work(self) -> RunFailed | None:
        """The others wait for rank 0's own work without a limit, so it must not wait for them."""
        work, alone = activity.current.slow_work, activity.current.alone
        stack = _main_stack() if alone and self.world_size > 1 else []
        calls = [frame.name for frame in stack if frame.filename.endswith("distributed_c10d.py")]
        if stack and not calls:  # NCCL returns at once, and blocks later
            entered = [status["entered"][0] for status in self.heartbeat.read_all()]
            calls = ["on the GPU"] if entered[self.rank] > min(entered) else []
        self.beats_in_collective = self.beats_in_collective + 1 if calls else 0
        if self.beats_in_collective * BEAT < LONE_COLLECTIVE_SECONDS:
            return None
        return RunFailed(
            f"Rank {self.rank} called a collective, {calls[0]}, while {work}:\n"
            f"{own_frames(stack)}"
            "No other rank runs this code, so it would wait for ever. Take the call out: score() "
            "already gets the Rows of all ranks."
        )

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
        deadline = time.monotonic() + EXIT_WAIT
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


def _main_stack() -> traceback.StackSummary:
    return traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True


class Heartbeat:
    """A rank's sign of life. Time counts in beats, so that a suspended job is no hang."""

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
            stack = _main_stack()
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


def _hang_report(statuses: list[Status], timeout: float) -> RunFailed:
    """Names the ranks that hold up a stalled job."""
    ranks = range(len(statuses))
    frozen = [rank for rank in ranks if statuses[rank]["silence"] >= timeout]
    least = min(map(_progress, statuses))
    late = frozen or [rank for rank in ranks if _progress(statuses[rank]) == least]
    waiting = [rank for rank in ranks if rank not in late]

    lines = [f"The ranks waited longer than trainer.timeout ({timeout:g}s)."]
    for rank in late[:3]:
        status = statuses[rank]
        step = status["step"]
        if rank in frozen:  # its last status is older than the stall
            step = min(statuses[other]["step"] for other in waiting)
        verb = "did not arrive" if waiting else "is stuck, like every other rank,"
        stack = _dumped_stack(status) if rank in frozen else status["frames"]
        where = f" Its stack:\n{stack}" if stack else " It is frozen, and gives no stack."
        lines.append(f"Rank {rank} on {status['host']} {verb} at step {step}.{where}".rstrip())
    if late[3:]:
        lines.append(f"The same goes for ranks {late[3:]}.")
    if waiting:
        status = statuses[waiting[0]]
        lines += [f"Rank {waiting[0]} on {status['host']} waits here:", status["frames"].rstrip()]
        if not frozen and status["entered"][0] > least[0]:
            lines.append("That is the task's own collective: every rank must call it, every time.")
    details = [f"Rank {rank}:\n{statuses[rank].get('stack', '')}" for rank in ranks]
    return RunFailed("\n".join(lines), "\n".join(details))


def _progress(status: Status) -> tuple[int, ...]:
    """Whoever has entered fewer collectives is the one that the others wait for."""
    task, decisions, gradients = status["entered"]
    return task, status["step"], decisions, gradients


def _dumped_stack(status: Status) -> str:
    """faulthandler writes the main thread last, with the innermost frame first."""
    with suppress(OSError, TypeError):
        frames = Path(status["dump"]).read_text().rpartition("first):\n")[2].splitlines()
        return "\n".join(reversed(frames[:6]))
    return ""
