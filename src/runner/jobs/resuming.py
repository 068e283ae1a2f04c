"""Continuing a run: which settings may change, and which checkpoint to trust."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ...engine.checkpoints import step_file
from ...engine.data import Data
from ...engine.state import State
from ...utils import checkpoint_file, files
from ...utils.errors import Refused
from ...utils.logging.console import warn
from ...utils.run_folder import DONE, LAST, RunFolder
from .. import config as configs
from ..config import Config

Changes = dict[str, tuple[Any, Any]]

# A change to these would make it another experiment.
FIXED = (
    *("seed", "init_from", "model.*", "task.*", "data.*", "optimizer._target_"),
    *("checkpoint.monitor", "checkpoint.mode", "trainer.overfit", "trainer.eval_samples"),
)
MOVABLE = ("data.root", "data.labels")  # as long as the data's fingerprint stays the same
FREE = ("data.num_workers", "data.eval_batch_size", "data.mirror", *MOVABLE)
LENGTHENING = ("trainer.max_steps", "trainer.max_epochs", "early_stop*")


@dataclass(frozen=True)
class ExistingRun:
    """What a folder already holds."""

    resumable: bool = False
    done: bool = False  # and no setting asks for more
    changes: Changes = field(default_factory=dict)


def inspect(folder: RunFolder, config: Config) -> ExistingRun:
    """Refuses a folder that `config` may not continue. It writes nothing."""
    if folder.path.exists() and not folder.path.is_dir():
        raise Refused(f"run_dir {folder.path} is a file. Name a folder.")
    if not folder.record.exists():
        ours = (folder.config, folder.metrics, folder.summary, folder.checkpoints, folder.log)
        for path in ours:
            if path.exists():
                raise Refused(f"{path} belongs to no training run. Choose another run_dir.")
        return ExistingRun()
    folder.check_format()
    summary = folder.read_summary()
    if not folder.saved() and not summary.get("step"):
        return ExistingRun()

    changes = configs.differences(configs.read(folder.config), config)
    changes = {key: pair for key, pair in changes.items() if key not in ("run_dir", "resume")}
    fixed = {k: pair for k, pair in changes.items() if _matches(k, FIXED) and k not in FREE}
    if fixed:
        raise _another_experiment(folder, fixed)
    steps = config["trainer"]["max_steps"]
    if steps and "trainer.max_epochs" in changes and "trainer.max_steps" not in changes:
        raise Refused(
            f"This run has trainer.max_steps={steps}, which replaces trainer.max_epochs. "
            "Change that instead, or add trainer.max_steps=null."
        )
    longer = any(_matches(key, LENGTHENING) for key in changes)
    done = summary.get("status") in DONE and not longer
    if not (done or folder.saved()):
        raise Refused(
            f"The run in {folder.path} reached step {summary['step']}, but its checkpoints are "
            "gone. Choose another run_dir, or delete that one."
        )
    return ExistingRun(True, done, changes)


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def listed(changes: Changes) -> str:
    lines = (f"{key}: {' -> '.join(map(configs.shown, pair))}" for key, pair in changes.items())
    return "".join(f"\n  {line}" for line in lines)


def _another_experiment(folder: RunFolder, changes: Changes) -> Refused:
    return Refused(
        f"{folder.path} holds a run that cannot go on with these settings:{listed(changes)}\n"
        "Undo them, or choose another run_dir; init_from= takes the weights along."
    )


def describe(data: Data) -> dict[str, Any]:
    """What a checkpoint remembers of its data."""
    sizes = {name: split.size for name, split in data.splits.items()}
    info = json.loads(json.dumps(dict(data.info), default=lambda value: value.tolist()))
    return {"info": info, "sizes": sizes, "fingerprint": data.fingerprint}


def check_data(folder: RunFolder, saved: Mapping[str, Any], data: Data, changes: Changes) -> None:
    moved = {key: changes[key] for key in MOVABLE if key in changes}
    now = describe(data)
    same = (saved["sizes"], saved["fingerprint"]) == (now["sizes"], now["fingerprint"])
    if moved and not (same and data.fingerprint):
        raise _another_experiment(folder, moved)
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
    by_inode: dict[int, int | None] = {}  # most files have two names
    steps = {}
    for path in folder.saved():
        inode = path.stat().st_ino
        if inode not in by_inode:
            try:
                by_inode[inode] = checkpoint_file.read(path)["step"]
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
