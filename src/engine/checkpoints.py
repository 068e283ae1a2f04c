"""Barrier-guarded checkpoints: rank 0 writes, and a file counts once every rank can open it.

A large one is copied into the host's memory, and written by a thread while training goes on. That
thread only makes the file. All that needs the other ranks happens in `finish`.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..utils import activity, checkpoint_file, distributed, files, signals
from ..utils.checkpoint_copy import Copy
from ..utils.errors import Refused, RunFailed
from ..utils.logging.console import warn
from ..utils.run_folder import BEST, LAST, OWN_CHECKPOINT, PREVIOUS, RunFolder
from .config import CheckpointConfig
from .learner import Learner
from .state import State
from .task import Task

POLL_SECONDS = 0.1
WRITE_SECONDS = 60  # that a rank with an error gives rank 0's write. Rank 0 may be dead
WRITES = "writes in the background"  # a counter
VISIBLE_SECONDS = 90  # NFS may remember an old name for a minute
# Every rank calls it with a checkpoint's content and the task. It may put a part somewhere else,
# and returns what is left for the file.
Store = Callable[[dict[str, Any], Task], dict[str, Any]]


def step_file(step: int) -> str:
    return f"step_{step:08d}.pt"


class Checkpoints:
    def __init__(
        self,
        config: CheckpointConfig,
        run: RunFolder,
        description: Mapping[str, Any],  # the config and the data, which every checkpoint holds
        timeout: float,
        stores: Sequence[Store] = (),
    ) -> None:
        self.config, self.run, self.folder = config, run, run.checkpoints
        self.description, self.timeout, self.stores = description, timeout, stores
        self.own_steps: set[int] = set()  # whose step files this run wrote, and so may delete
        self.listed_shards: dict[tuple[str, bytes], set[str]] = {}  # what `tidy` has read so far
        self.unfinished: State | None = None  # as it was at the save that does not count yet
        self.copy = Copy()
        self.background: Future | None = None  # on rank 0: the write of that copy

    def is_due(self, step: int) -> bool:
        return _falls_on(step, self.config.every) or _falls_on(step, self.config.keep_every)

    def save(self, state: State, learner: Learner, *, may_go_on: bool = False) -> None:
        """Every rank calls this. With `may_go_on`, it can return before the file is written."""
        self.finish()
        if _falls_on(state.step, self.config.keep_every) and state.step not in state.permanent:
            state.permanent.append(state.step)
        with activity.timed("saving"):
            self.own_steps |= set(state.kept)
            state.kept = distributed.on_rank_zero("saving", lambda: self._still_there(state))
            content = {**self.description, **state.state_dict(), **learner.state_dict()}
            content["own_steps"] = sorted(self.own_steps)  # in case of a kill before `tidy`
            with self._explaining_failure(state.step):
                for store in self.stores:
                    content = store(content, learner.task)
            saved = self.unfinished = replace(
                state, kept=[*state.kept], permanent=[*state.permanent]
            )
            is_written = distributed.on_rank_zero(
                "saving a checkpoint", lambda: self._start_writing(content, saved, may_go_on)
            )
        if is_written:
            self.finish()

    def finish(self, *, only_if_written: bool = False) -> None:
        """Every rank calls this. It waits for the last save, and makes that count."""
        state, last = self.unfinished, self.folder / LAST
        if state is None:
            return
        is_busy = self.background is not None and not self.background.done()
        if only_if_written and distributed.all_reduce_max([is_busy])[0]:
            return
        self.unfinished = None
        with activity.timed("saving"):
            # The seal tells the new file from the one before, which had the same name.
            seal = distributed.on_rank_zero("saving a checkpoint", self._seal_once_written)
            if blind := save_barrier(last, seal, self.timeout):
                raise RunFailed(
                    f"Ranks {blind} cannot open the new {last}. Is it on a shared file system?"
                )
            # Older files go only now.
            tidy = self._explaining_failure(state.step)(self.tidy)
            distributed.on_rank_zero("saving a checkpoint", lambda: tidy(state))
        self.own_steps = set(state.kept)

    @contextmanager
    def leaving_no_thread(self) -> Iterator[None]:
        """Goes around the loop. An error there ends all ranks, so it first waits for the write."""
        try:
            yield
        finally:
            with activity.slow("saving a checkpoint"):
                deadline = time.monotonic() + WRITE_SECONDS
                while self.unfinished and distributed.counter(WRITES):
                    if signals.stop.is_insisting or time.monotonic() > deadline:
                        break
                    time.sleep(POLL_SECONDS)
                while self.background and wait([self.background], POLL_SECONDS).not_done:
                    self.copy.is_dropped = signals.stop.is_insisting
            self.copy = Copy()  # frees its memory for the test and the export

    def _still_there(self, state: State) -> list[int]:
        """The best steps, without any whose file someone has deleted in the meantime."""
        kept = []
        for step in state.kept:
            path = self.folder / step_file(step)
            if step != state.step and not path.exists():
                with suppress(OSError, Refused):  # best.pt may be another name of the same file
                    if checkpoint_file.read(self.folder / BEST, verify=False)["step"] == step:
                        files.link(self.folder / BEST, path)
            if step == state.step or path.exists():
                kept.append(step)
            else:
                warn(f"{path} was deleted, so step {step} no longer counts among the best.")
        if kept != state.kept:  # this step may take a free place
            state.keep_best_of({*kept, state.step})
        return state.kept

    def _start_writing(self, content: dict[str, Any], state: State, may_go_on: bool) -> bool:
        """Returns whether the file is there already."""
        with self._explaining_failure(state.step):
            is_copied = may_go_on and self.copy.take(content)
        if not is_copied:
            self._write(partial(checkpoint_file.write, checkpoint=content), state)
            return True
        distributed.counter(WRITES, add=1)
        thread = ThreadPoolExecutor(1)
        self.background = thread.submit(self._write, self.copy.to_file, state)
        thread.submit(distributed.counter, WRITES, add=-1)  # after the write, however that ends
        thread.shutdown(wait=False)
        return False

    def _write(self, write_to: Callable[[Path], None], state: State) -> None:
        last = self.folder / LAST
        with self._explaining_failure(state.step):
            self.folder.mkdir(exist_ok=True)
            # The file is written once, under a temporary name. Its other names are hard links.
            with files.replacing(last) as new:
                write_to(new)
                if state.among_best or state.step in state.permanent:
                    files.link(new, self.folder / step_file(state.step))
                if last.exists():
                    files.link(last, self.folder / PREVIOUS)
            files.flush_folder(self.folder)

    def _seal_once_written(self) -> bytes:
        if self.background:
            self.background.result()  # raises what has gone wrong there
            self.background = None
        return checkpoint_file.seal_of(self.folder / LAST)

    @contextmanager
    def _explaining_failure(self, step: int) -> Iterator[None]:
        try:
            yield
        except Refused as error:  # the task's state has come to hold something that cannot be saved
            raise RunFailed(f"Step {step} was not saved. {error}") from None
        except OSError as error:
            raise RunFailed(
                f"The checkpoint of step {step} could not be saved in {self.folder}: "
                f"{error.strerror}. The older checkpoints are intact; make room, then resume."
            ) from error

    def tidy(self, state: State) -> None:
        """Makes best.pt, the step files and the summary match `state`. Rank 0 calls it."""
        entry = best(state)
        if entry is None:
            (self.folder / BEST).unlink(missing_ok=True)
        else:
            files.link(self.run.path / entry["path"], self.folder / BEST)
        self.run.update_summary(step=state.step, best=entry)
        for step in self.own_steps - {*state.kept, *state.permanent}:
            (self.folder / step_file(step)).unlink(missing_ok=True)
        for path in self.folder.glob(".*.tmp"):
            meant = files.TEMPORARY.fullmatch(path.name)
            if meant and OWN_CHECKPOINT.fullmatch(meant[1]):
                path.unlink()
        checkpoint_file.remove_unlisted_shards(self.folder, self.listed_shards)


def _falls_on(step: int, every: int | None) -> bool:
    return every is not None and step % every == 0


def best(state: State) -> dict[str, Any] | None:
    """The summary's entry for the best checkpoint, if there is one."""
    if state.goal is None and state.step > 0:  # no validation: the last stands for the best
        path = Path("checkpoints", LAST)
        return {"step": state.step, "path": str(path), "value": None, "monitor": None, "mode": None}
    if state.goal is None or not state.kept:
        return None
    step = state.kept[0]
    path = Path("checkpoints", step_file(step))
    value = state.validations[step][state.goal.monitor]
    return {"step": step, "path": str(path), "value": value, **vars(state.goal)}


def save_barrier(path: Path, seal: bytes, timeout: float) -> list[int]:
    """Waits until every rank sees the file that rank 0 sees. Returns the ranks that never did.

    A plain barrier is not enough: on a network file system, another node may see a file late.
    """
    deadline = time.monotonic() + timeout

    def is_visible() -> bool:
        with suppress(OSError):
            return checkpoint_file.seal_of(path) == seal and checkpoint_file.has_its_shards(path)
        return False

    with activity.slow("waiting for the file system"):
        while not (seen := is_visible()) and time.monotonic() < deadline:
            for folder in reversed(path.parents[:4]):  # the run's folder may be new too
                files.refresh(folder)
            time.sleep(0.02)
    answers = distributed.all_gather_object(seen)
    return [rank for rank, has_seen in enumerate(answers) if not has_seen]


def read_on_all_ranks(path: Path, timeout: float) -> dict[str, Any]:
    """Every rank reads the checkpoint that rank 0 has under this name, and no older one."""
    seal = distributed.on_rank_zero("reading a checkpoint", lambda: checkpoint_file.seal_of(path))
    stale = save_barrier(path, seal, min(timeout, VISIBLE_SECONDS))
    if not stale:
        with activity.slow("reading a checkpoint"):
            saved = checkpoint_file.read(path, verify=False)
        steps = distributed.all_gather_object(saved["step"])
        stale = [rank for rank, step in enumerate(steps) if step != steps[0]]
    if stale:
        raise RunFailed(
            f"Ranks {stale} do not see the same {path} as rank 0. Their nodes show an old copy, "
            "or none. Check that all nodes share the folder, then start the run again."
        )
    return saved
