"""Continuing a run: whether its data is the same, and which checkpoint to trust."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...engine.checkpoints import step_file
from ...engine.data import Data
from ...engine.state import State
from ...utils import checkpoint_file, files
from ...utils.errors import Refused
from ...utils.logging.console import warn
from ...utils.rules import OnResume
from ...utils.run_folder import LAST, RunFolder
from .existing_run import Changes, another_experiment, with_rule


def describe(data: Data) -> dict[str, Any]:
    """What a checkpoint remembers of its data."""
    sizes = {name: split.size for name, split in data.splits.items()}
    info = json.loads(json.dumps(dict(data.info), default=_as_json))
    return {"info": info, "sizes": sizes, "fingerprint": data.fingerprint}


def _as_json(fact: Any) -> Any:
    if not hasattr(fact, "tolist"):
        raise Refused(
            f"The data's info holds a {type(fact).__name__}, which a checkpoint cannot hold. "
            "Use numbers, text, lists and dicts."
        )
    return fact.tolist()


def check_data(folder: RunFolder, saved: Mapping[str, Any], data: Data, changes: Changes) -> None:
    moved = with_rule(changes, OnResume.SAME_DATA)
    now = describe(data)
    same = (saved["sizes"], saved["fingerprint"]) == (now["sizes"], now["fingerprint"])
    if moved and not (same and data.fingerprint):
        raise another_experiment(folder, moved)
    if not same:
        raise Refused(
            f"The data has changed since the run in {folder.path} was saved (sizes {saved['sizes']}"
            f", now {now['sizes']}). Restore it, or start a new run with init_from=."
        )


@dataclass(frozen=True)
class Survey:
    steps: dict[Path, int]  # of the whole checkpoints
    damaged: list[Path]

    @property
    def newest(self) -> Path | None:
        return max(self.steps, key=lambda p: (p.name == LAST, self.steps[p]), default=None)


def survey(folder: RunFolder) -> Survey:
    """Verifies the checkpoints that a resume may need."""
    by_inode: dict[int, int | None] = {}  # most files have two names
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
                archived |= set(
                    map(step_file, set(saved.get("permanent", ())) - set(saved["kept"]))
                )
            except checkpoint_file.Damaged:
                by_inode[inode] = None
        steps[path] = by_inode[inode]
    whole = {path: step for path, step in steps.items() if step is not None}
    return Survey(whole, [path for path in steps if path not in whole])


def repair(folder: RunFolder, found: Survey, state: State) -> None:
    """Sets damaged files aside, and gives the best and the newest of the rest their names."""
    for path in found.damaged:
        aside = path.replace(path.with_name(f"{path.name}.damaged"))
        warn(f"{path} is damaged: cut short or altered. It was set aside as {aside.name}.")
    by_step = {step: path for path, step in found.steps.items()}
    if state.kept and state.kept[0] not in by_step:
        warn(f"The best checkpoint, of step {state.kept[0]}, is gone. A worse one may follow it.")
    state.keep_best_of(by_step)
    names = {step_file(step): by_step[step] for step in state.kept} | {LAST: found.newest}
    for name, source in names.items():
        if source is not None and not (folder.checkpoints / name).exists():
            files.link(source, folder.checkpoints / name)
