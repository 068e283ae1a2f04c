"""Continuing a run, or branching from it: which checkpoint to trust."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ...engine.checkpoints import step_file
from ...engine.state import State
from ...utils import checkpoint_file
from ...utils.errors import Refused, first_few
from ...utils.logging.console import warn
from ...utils.run_folder import BEST, LAST, RunFolder


@dataclass(frozen=True)
class Survey:
    steps: dict[Path, int]  # of the whole checkpoints
    damaged: dict[Path, str]  # each with what is wrong

    @property
    def newest(self) -> Path | None:
        return max(self.steps, key=lambda p: (p.name == LAST, self.steps[p]), default=None)


def survey(folder: RunFolder) -> Survey:
    """Verifies the checkpoints that a resume may need."""
    by_inode: dict[int, int | str] = {}  # a step, or what is wrong. Most files have two names
    steps = {}
    archived: set[str] = set()  # only for checkpoint.keep_every; there may be terabytes of them
    for path in sorted(folder.saved(), key=lambda p: (p.name == LAST, p.name), reverse=True):
        if path.name in archived:
            continue
        inode = path.stat().st_ino
        if inode not in by_inode:
            try:
                saved = checkpoint_file.read(path)
                by_inode[inode] = saved["step"]
                archived |= set(map(step_file, set(saved["permanent"]) - set(saved["kept"])))
            except checkpoint_file.Damaged as error:
                by_inode[inode] = error.reason
        steps[path] = by_inode[inode]
    whole = {path: step for path, step in steps.items() if isinstance(step, int)}
    damaged = {path: reason for path, reason in steps.items() if isinstance(reason, str)}
    if steps and not whole:
        raise Refused(
            "Every checkpoint of this run is damaged. Nothing was changed. "
            "Restore one from a backup, or start again with another run_dir:"
            + first_few([f"{path}: {reason}" for path, reason in damaged.items()])
        )
    return Survey(whole, damaged)


def survey_branch_point(path: Path) -> Survey:
    """The checkpoint, and those that were its run's best at the time, if they are still there."""
    saved = checkpoint_file.read(path)
    steps = {path: saved["step"]}
    for step in set(saved["kept"]) - {saved["step"]}:
        for other in (path.with_name(step_file(step)), path.with_name(BEST)):
            with suppress(OSError, Refused):
                theirs = checkpoint_file.read(other)
                scores = theirs["validations"].get(step)
                if theirs["step"] == step and repr(scores) == repr(saved["validations"][step]):
                    steps[other] = step
                    break
    return Survey(steps, damaged={})


def repair(folder: RunFolder, found: Survey, state: State) -> None:
    """Sets damaged files aside, and gives the best and the newest of the rest their names."""
    for path, reason in found.damaged.items():
        names = (path.with_name(f"{path.name}.damaged{number or ''}") for number in count())
        aside = path.replace(next(name for name in names if not name.exists()))
        warn(f"{path} is damaged: {reason}. It was set aside as {aside.name}.")
    by_step = {step: path for path, step in found.steps.items()}
    if state.kept and state.kept[0] not in by_step:
        warn(f"The best checkpoint, of step {state.kept[0]}, is gone. A worse one may follow it.")
    state.keep_best_of(by_step)
    folder.checkpoints.mkdir(exist_ok=True)
    sources = {LAST: found.newest} | {step_file(step): by_step[step] for step in state.kept}
    for name, source in sources.items():
        if source is not None and not (folder.checkpoints / name).exists():
            checkpoint_file.link(source, folder.checkpoints / name)
