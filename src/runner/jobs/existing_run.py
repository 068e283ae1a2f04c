"""What a run folder already holds, and whether a config may continue it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...utils.errors import Refused
from ...utils.metric_names import is_further_training, is_held_out
from ...utils.rules import OnResume
from ...utils.run_folder import DONE, LAST, RunFolder
from .. import config as configs
from ..config import Config, schema
from ..config.upgrading import upgraded

Changes = dict[str, tuple[Any, Any]]  # by key: the stored value, and the new one


@dataclass(frozen=True)
class ExistingRun:
    stamp: list[int]  # of the folder, when it was inspected
    resumable: bool = False
    done: bool = False  # and no setting asks for more
    changes: Changes = field(default_factory=dict)
    branches: bool = False  # the folder is new, and starts from the checkpoint in `resume`


def inspect(folder: RunFolder, config: Config) -> ExistingRun:
    """Refuses a folder that `config` may not continue. It writes nothing."""
    if folder.path.exists() and not folder.path.is_dir():
        raise Refused(f"run_dir {folder.path} is a file. Name a folder.")
    stamp = folder.stamp()
    if not folder.record.exists():
        ours = (folder.config, folder.metrics, folder.summary, folder.checkpoints, folder.log)
        for path in (*ours, folder.error, folder.curves):
            if path.exists():
                raise Refused(f"{path} belongs to no training run. Choose another run_dir.")
    folder.check_format()
    summary, branch_point = folder.read_summary(), config["resume"]
    branched_from = folder.read_record().get("branched_from")
    if branch_point and folder.record.exists() and branched_from != branch_point:
        raise Refused(f"{folder.path} holds another run. A branch needs a new run_dir.")
    if branch_point and not folder.saved():
        stored = _config_in(Path(branch_point))
        # Another seed gives other batches from here on, which may avoid a loss spike.
        changes = _allowed_changes(Path(branch_point), stored | {"seed": config["seed"]}, config)
        return ExistingRun(stamp, resumable=True, changes=changes, branches=True)
    if not folder.saved() and not summary.get("step"):
        return ExistingRun(stamp)

    changes = _allowed_changes(folder.path, configs.read(folder.config), config)
    done = summary.get("status") in DONE and not with_rule(changes, OnResume.EXTENDS)
    if not (done or folder.saved()):
        raise Refused(
            f"The run in {folder.path} reached step {summary['step']}, but its checkpoints are "
            "gone. Choose another run_dir, or delete that one."
        )
    return ExistingRun(stamp, True, done and not _is_longer_than_trained(folder, config), changes)


def _config_in(checkpoint: Path) -> Config:
    from ...utils import checkpoint_file  # imports torch, for which a misspelt key must not wait

    return upgraded(checkpoint_file.read(checkpoint, verify=False)["config"])


def _is_longer_than_trained(folder: RunFolder, config: Config) -> bool:
    """config.yaml may be ahead of the run: edited by hand, or written just before a kill."""
    try:
        trained = _config_in(folder.checkpoints / LAST)
    except (OSError, Refused):
        return False
    return bool(with_rule(configs.differences(trained, config), OnResume.EXTENDS))


def _allowed_changes(run: Path, stored: Config, config: Config) -> Changes:
    changes = configs.differences(stored, config)
    changes = {key: pair for key, pair in changes.items() if key not in ("run_dir", "resume")}
    if fixed := with_rule(changes, OnResume.REFUSED):
        raise another_experiment(run, fixed)
    length = schema.length_key(config)
    changed = [key for key in schema.LENGTHS if f"trainer.{key}" in changes]
    if changed and schema.LENGTHS.index(changed[0]) > schema.LENGTHS.index(length):
        raise Refused(
            f"This run has trainer.{length}={config['trainer'][length]}, which replaces "
            f"trainer.{changed[0]}. Change that instead, or add trainer.{length}=null."
        )
    return changes


def with_rule(changes: Changes, rule: OnResume) -> Changes:
    return {key: pair for key, pair in changes.items() if _rule(key, *pair) is rule}


def _rule(key: str, old: Any, new: Any) -> OnResume:
    """Any path in `data` may say where the samples are, whatever its key is called."""
    rule, parts = schema.on_resume(key), key.split(".")
    if rule is not OnResume.REFUSED or parts[0] != "data" or parts[-1] == "_target_":
        return rule
    is_a_set = parts[1] == "train" or is_further_training(parts[1]) or is_held_out(parts[1])
    names_samples = len(parts) == 2 or is_a_set
    return (
        OnResume.SAME_DATA if names_samples and _is_path(new) and type(old) is type(new) else rule
    )


def _is_path(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(map(_is_path, value))
    return isinstance(value, str) and ("/" in value or os.path.lexists(value))


def listed(changes: Changes) -> str:
    lines = (f"{key}: {' -> '.join(map(configs.shown, pair))}" for key, pair in changes.items())
    return "".join(f"\n  {line}" for line in lines)


def another_experiment(run: Path, changes: Changes) -> Refused:
    return Refused(
        f"The run in {run} cannot be resumed with these changes:{listed(changes)}\n"
        "Undo them, or choose another run_dir. To start a new run from its weights, add init_from=."
    )
