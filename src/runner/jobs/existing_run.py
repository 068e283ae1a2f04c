"""What a run folder already holds, and whether a config may continue it."""

from dataclasses import dataclass, field
from typing import Any

from ...utils.errors import Refused
from ...utils.rules import OnResume
from ...utils.run_folder import DONE, RunFolder
from .. import config as configs
from ..config import Config, schema

Changes = dict[str, tuple[Any, Any]]  # by key: the stored value, and the new one


@dataclass(frozen=True)
class ExistingRun:
    stamp: list[int]  # of the folder, when it was inspected
    resumable: bool = False
    done: bool = False  # and no setting asks for more
    changes: Changes = field(default_factory=dict)


def inspect(folder: RunFolder, config: Config) -> ExistingRun:
    """Refuses a folder that `config` may not continue. It writes nothing."""
    if folder.path.exists() and not folder.path.is_dir():
        raise Refused(f"run_dir {folder.path} is a file. Name a folder.")
    stamp = folder.stamp()
    if not folder.record.exists():
        ours = (folder.config, folder.metrics, folder.summary, folder.checkpoints, folder.log)
        for path in ours:
            if path.exists():
                raise Refused(f"{path} belongs to no training run. Choose another run_dir.")
        return ExistingRun(stamp)
    folder.check_format()
    summary = folder.read_summary()
    if not folder.saved() and not summary.get("step"):
        return ExistingRun(stamp)

    changes = configs.differences(configs.read(folder.config), config)
    changes = {key: pair for key, pair in changes.items() if key not in ("run_dir", "resume")}
    if fixed := with_rule(changes, OnResume.REFUSED):
        raise another_experiment(folder, fixed)
    steps = config["trainer"]["max_steps"]
    if steps and "trainer.max_epochs" in changes and "trainer.max_steps" not in changes:
        raise Refused(
            f"This run has trainer.max_steps={steps}, which replaces trainer.max_epochs. "
            "Change that instead, or add trainer.max_steps=null."
        )
    done = summary.get("status") in DONE and not with_rule(changes, OnResume.EXTENDS)
    if not (done or folder.saved()):
        raise Refused(
            f"The run in {folder.path} reached step {summary['step']}, but its checkpoints are "
            "gone. Choose another run_dir, or delete that one."
        )
    return ExistingRun(stamp, True, done, changes)


def with_rule(changes: Changes, rule: OnResume) -> Changes:
    return {key: pair for key, pair in changes.items() if schema.on_resume(key) is rule}


def listed(changes: Changes) -> str:
    lines = (f"{key}: {' -> '.join(map(configs.shown, pair))}" for key, pair in changes.items())
    return "".join(f"\n  {line}" for line in lines)


def another_experiment(folder: RunFolder, changes: Changes) -> Refused:
    return Refused(
        f"The run in {folder.path} cannot be resumed with these changes:{listed(changes)}\n"
        "Undo them, or choose another run_dir. To start a new run from its weights, add init_from=."
    )
