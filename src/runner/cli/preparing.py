"""From overrides to a checked request: a new run, a resumed run, or an evaluation."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from ...utils.errors import Refused
from ...utils.run_folder import RunFolder, find_checkpoint
from .. import config as configs
from ..config import Config, schema
from ..config.composing import Composer, given
from ..config.targets import check_targets
from ..jobs.request import Request
from ..launch.rank_info import find_rank_info


def training_config(composer: Composer, overrides: Sequence[Override]) -> DictConfig:
    run = given(overrides, "resume")
    if run is None:
        node = composer.compose(overrides)
        if node.get("resume") is None:
            return node
        run = node.resume  # set in a YAML file
    folder = RunFolder(Path(str(run)).expanduser().resolve())
    if not (folder.config.is_file() and folder.record.is_file()):
        raise Refused(f"resume={run} is not a run's folder. To start from weights, use init_from=.")
    folder.check_format()
    elsewhere = given(overrides, "run_dir")
    if elsewhere is not None and Path(str(elsewhere)).resolve() != folder.path:
        raise Refused("A resumed run stays in its folder. Drop run_dir=, or resume a copy.")
    if any(each.key_or_group.startswith("vars.") for each in overrides):
        raise Refused(
            "A stored config is already resolved, so vars has no effect. Set the key itself."
        )
    stored: Config = configs.read(folder.config) | {"run_dir": str(folder.path)}
    if find_rank_info() is not None:  # the job decides
        stored["trainer"] |= {"gpus": "auto", "nodes": "auto"}
    if "node_rank" in stored["launcher"]:  # what is stored is node 0's
        stored["launcher"]["node_rank"] = None
    others = [each for each in overrides if each.key_or_group != "resume"]
    node = composer.on_top_of(stored, others)
    node.resume = None
    return node


def evaluation_config(composer: Composer, overrides: Sequence[Override]) -> DictConfig:
    source = given(overrides, "ckpt")
    if source is None:
        raise Refused("There is nothing to evaluate. Name a run or a checkpoint: ckpt=RUN_OR_FILE")
    path = find_checkpoint(Path(str(source)).expanduser().resolve())
    from ...utils import checkpoint_file  # imports torch

    stored = checkpoint_file.read(path)["config"]
    own = Composer(composer.config_dir, "eval").compose([])
    # What only training needs may not even be importable here.
    stored |= {"launcher": {}, "callbacks": {}}
    if schema.has_own_logger(stored):
        stored["logger"] = {}
    for key, value in configs.resolve(own).items():
        stored[key] = stored[key] | value if isinstance(value, dict) else value
    stored |= {"ckpt": str(path), "init_from": None}
    node = composer.on_top_of(stored, [each for each in overrides if each.key_or_group != "ckpt"])
    for key in ("batch_size", "eval_batch_size"):  # data= must not change the scores' batches
        if given(overrides, "data") and given(overrides, f"data.{key}") is None:
            node.data[key] = stored["data"][key]
    return node


def request(kind: str, config: Config, command: str, resume_command: str = "resume={}") -> Request:
    """Takes a config from `checks.checked`, and runs the remaining checks, which import torch."""
    if kind == "check":
        config = {section: config[section] for section in ("trainer", "launcher")}
    else:
        check_targets(config)
    from ..launch.start import prepare

    return prepare(Request(kind, config, command, resume_command))


def submitted(file: Path) -> Request:
    """Inside a SLURM job: the request that was checked and queued on the login node."""
    from ..launch import slurm
    from ..launch.start import prepare

    return prepare(slurm.queued_request(file))
