"""Barrier-guarded checkpoints: rank 0 writes, and no rank goes on until it can open the file."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..utils import activity, checkpoint_file, distributed, files
from ..utils.errors import RunFailed
from ..utils.run_folder import BEST, LAST, PREVIOUS, RunFolder
from .state import State
from .step import TrainStep


def step_file(step: int) -> str:
    return f"step_{step:08d}.pt"


class Checkpoints:
    def __init__(self, folder: RunFolder, description: Mapping[str, Any], timeout: float) -> None:
        self.run, self.folder = folder, folder.checkpoints
        self.description, self.timeout = description, timeout

    def save(self, state: State, train_step: TrainStep) -> None:
        with activity.timed("saving"):
            content = {**self.description, **state.state_dict(), **train_step.state_dict()}
            seal = distributed.on_rank_zero(
                "saving a checkpoint", lambda: self._write(content, state)
            )
            last = self.folder / LAST
            blind = save_barrier(lambda: checkpoint_file.seal_of(last) == seal, self.timeout)
        if blind:
            raise RunFailed(f"Ranks {blind} cannot open {last}. Is it on a shared file system?")

    def _write(self, content: dict[str, Any], state: State) -> bytes:
        last = self.folder / LAST
        try:
            self.folder.mkdir(exist_ok=True)
            with files.replacing(last) as new:
                checkpoint_file.write(new, content)
                if state.among_best:
                    files.link(new, self.folder / step_file(state.step))
                if last.exists():
                    files.link(last, self.folder / PREVIOUS)
            files.flush(self.folder)
            self.tidy(state)
        except OSError as error:
            raise RunFailed(
                f"The checkpoint of step {state.step} could not be saved in {self.folder}: "
                f"{error.strerror}. The older checkpoints are intact; make room, then resume."
            ) from error
        return checkpoint_file.seal_of(last)

    def tidy(self, state: State) -> None:
        """Makes best.pt, the step files and the summary match `state`. Rank 0 calls it."""
        if state.kept:
            files.link(self.folder / step_file(state.kept[0]), self.folder / BEST)
        else:
            (self.folder / BEST).unlink(missing_ok=True)
        self.run.update_summary(step=state.step, best=best(state))
        kept = {step_file(step) for step in state.kept}
        for path in [*self.folder.glob("step_*.pt"), *self.folder.glob(".*.tmp")]:
            if path.name not in kept:
                path.unlink()


def best(state: State) -> dict[str, Any] | None:
    """The summary's entry for the best checkpoint."""
    if not state.kept:
        return None
    step, goal = state.kept[0], state.goal
    path = Path("checkpoints", step_file(step))
    value = state.validations[step][goal.monitor]
    return {"step": step, "path": str(path), "value": value, **vars(goal)}


def save_barrier(sight: Callable[[], bool], timeout: float) -> list[int]:
    """The ranks on which `sight` stays false. A network file system may need a moment."""
    deadline, seen = time.monotonic() + timeout, False
    with activity.slow("waiting for the file system"):
        while not seen and time.monotonic() < deadline:
            with suppress(OSError):
                seen = sight()
            time.sleep(0 if seen else 0.05)
    return [
        rank for rank, has_seen in enumerate(distributed.all_gather_object(seen)) if not has_seen
    ]
