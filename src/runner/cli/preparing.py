"""From overrides to a checked request: a new run, a resumed run, or an evaluation."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from ... import extras
from ...utils.errors import Refused
from ...utils.logging.console import warn
from ...utils.rules import OnResume
from ...utils.run_folder import LAST, RunFolder, find_checkpoint
from ...utils.trees import flatten
from .. import config as configs
from ..config import PLAN_KEYS, Config, hydra_conventions, masks, schema, trust
from ..config.composing import Composer, given, lines
from ..config.targets import check_targets
from ..config.upgrading import upgraded, without_unused_keys
from ..jobs import code_archive
from ..jobs.existing_run import with_rule
from ..jobs.request import Request
from ..launch import snapshot
from ..launch.rank_info import find_rank_info

JOBS = {"train": "runner.jobs.train_job.TrainJob", "eval": "runner.jobs.eval_job.EvalJob"}


def training_config(composer: Composer, overrides: Sequence[Override]) -> DictConfig:
    run = given(overrides, "resume")
    if run is None:
        settings = composer.with_hydra(overrides)
        composer.warn_of_hydra_settings(settings)
        node = composer.for_job(settings)
        if node.get("resume") is None:
            return node
        run = node.resume  # set in a YAML file
    source = Path(str(run)).expanduser().resolve()
    run_dir = given(overrides, "run_dir")
    stored = _of_branch_point(source, run_dir) if source.is_file() else _of_run(source, run_dir)
    _check_trust(composer, overrides, source, stored)
    if any(each.key_or_group.startswith("vars.") for each in overrides):
        raise Refused(
            "A stored config is already resolved, so vars has no effect. Set the key itself."
        )
    for key in flatten(stored):
        if schema.on_resume(key) is OnResume.REFUSED:
            extras.require_for(key)
    stored = without_unused_keys(stored, also_if_on=True)  # the run can go on without these
    if find_rank_info() is not None:  # the job decides
        stored["trainer"] |= {"gpus": "auto", "nodes": "auto"}
    if "node_rank" in stored["launcher"]:  # what is stored is node 0's
        stored["launcher"]["node_rank"] = None
    others = [each for each in overrides if each.key_or_group != "resume"]
    return _with_moved_table(composer.on_top_of(stored, others), stored)


def _check_trust(
    composer: Composer, overrides: Sequence[Override], source: Path, stored: Config
) -> None:
    if given(overrides, "trust") is not True:
        composer.make_modules_importable()
        trust.check(stored, source, composer.config_dir, named=lines(overrides))


def _with_moved_table(node: DictConfig, stored: Config) -> DictConfig:
    """A label table that lay among the images has moved with them."""
    root, table = stored["data"].get("root"), stored["data"].get("labels")
    lay_inside = isinstance(table, str) and root and Path(table).is_relative_to(root)
    if lay_inside and node.data.get("labels") == table and not Path(table).exists():
        node.data.labels = str(Path(table).relative_to(root))
    return node


def _of_run(path: Path, run_dir: object) -> Config:
    folder = RunFolder(path)
    if not (folder.config.is_file() and folder.record.is_file()):
        raise Refused(
            f"resume={path} is not a run's folder. To start from weights, use init_from=."
        )
    folder.check_format()
    if run_dir is not None and Path(str(run_dir)).resolve() != folder.path:
        raise Refused(
            "A resumed run stays in its folder. Drop run_dir=, or branch from one of its "
            f"checkpoints: resume={folder.checkpoints / LAST}"
        )
    return configs.read(folder.config) | {"run_dir": str(folder.path), "resume": None}


def _of_branch_point(path: Path, run_dir: object) -> Config:
    """`resume` stays set, which tells the ranks where the new run starts."""
    if run_dir is None or Path(str(run_dir)).resolve() == path.parent.parent:
        raise Refused(
            "resume=FILE starts a branch from that checkpoint, so it needs a new run_dir=. To "
            "continue the run itself, name its folder: resume=RUN."
        )
    from ...utils import checkpoint_file  # imports torch

    if checkpoint_file.read(path).get("averaged"):
        raise Refused(f"{path} is an average, and has no optimizer to resume. Use init_from=.")
    return _of_checkpoint(path) | {"resume": str(path)}


def _of_checkpoint(path: Path) -> Config:
    """Its config, with the place where its run last found the data."""
    from ...utils import checkpoint_file  # imports torch

    stored, run = upgraded(checkpoint_file.read(path)["config"]), RunFolder(path.parent.parent)
    if run.record.is_file() and run.config.is_file():
        latest = configs.read(run.config)
        is_its_run = not with_rule(configs.differences(stored, latest), OnResume.REFUSED)
        if is_its_run:
            stored["data"] |= {k: v for k, v in latest["data"].items() if k not in PLAN_KEYS}
    return stored


def evaluation_config(
    composer: Composer, overrides: Sequence[Override], with_secrets: Config | None = None
) -> DictConfig:
    source = given(overrides, "ckpt")
    if source is None:
        raise Refused("There is nothing to evaluate. Name a run or a checkpoint: ckpt=RUN_OR_FILE")
    path = find_checkpoint(Path(str(source)).expanduser().resolve())
    stored = masks.revealed(_of_checkpoint(path), lambda: with_secrets or {})
    own = Composer(composer.config_dir, "eval").compose([])
    # What only training needs may not even be importable here.
    stored = without_unused_keys(stored, also_if_on=True) | {"launcher": {}, "callbacks": {}}
    if schema.has_own_logger(stored):
        stored["logger"] = {}
    for key, value in configs.resolve(own).items():
        stored[key] = stored[key] | value if isinstance(value, dict) else value
    _check_trust(composer, overrides, path, stored)
    stored |= {"ckpt": str(path), "init_from": None, "resume": None}
    node = composer.on_top_of(stored, [each for each in overrides if each.key_or_group != "ckpt"])
    for key in ("batch_size", "eval_batch_size"):  # data= must not change the scores' batches
        if given(overrides, "data") and given(overrides, f"data.{key}") is None:
            node.data[key] = stored["data"][key]
    return _with_moved_table(node, stored)


def request(
    kind: str,
    config: Config,
    command: str,
    resume_command: str = "resume={}",
    job: dict[str, Any] | None = None,
) -> Request:
    """Takes a config from `checks.checked`, and runs the remaining checks, which import torch."""
    check_targets(config)
    from ..launch.start import prepare

    modules = code_archive.own_modules(config)  # the checks have imported them
    return prepare(
        Request(kind, config, JOBS[kind], command, resume_command, job=job, modules=modules)
    )


def submitted(file: Path) -> Request:
    """Inside a SLURM job: the request that was checked and queued on the login node."""
    request = snapshot.queued_request(file)
    masks.refuse_masks(request.config)
    os.environ.update(extras.variables(request.config))
    from ..launch.start import prepare

    return prepare(request)


def warn_of_ignored_keys(config: Config) -> None:
    for notice in hydra_conventions.notices_about_targets(config):
        warn(notice)
