"""Refuses a bad config before any rank starts. Nothing here imports torch."""

import copy
import re
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import get_args

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ... import extras
from ...engine.config import EarlyStopConfig
from ...utils.errors import Refused, did_you_mean, first_line
from ...utils.metric_names import is_held_out, usual_mode
from ...utils.rules import Count
from ...utils.run_folder import RunFolder, find_checkpoint
from ...utils.trees import flatten
from .. import config as configs
from . import Config, hydra_private, masks, schema, shown, values
from .upgrading import with_moved_targets, without_unused_keys

NEW_TRAINER_KEY = (
    "A key of your own needs both a default in conf/trainer/default.yaml, and a type in "
    "TrainerConfig (src/engine/config.py)."
    " Then use trainer.{name} in src/engine/loop.py or step.py."
)


def checked(node: DictConfig) -> Config:
    """The config as plain data, with absolute paths and the values that follow from others."""
    hydra_private.use_hydra_section_of(node)
    try:
        if "run_dir" in node and node.run_dir is None:  # or ${run_dir}/x would be None/x
            node = copy.deepcopy(node)
            OmegaConf.set_readonly(node, False)
            node.run_dir = f"\\{configs.RUN_DIR}"
        config = configs.resolve(node)
    except MissingMandatoryValue as error:
        raise Refused(f"{error.full_key} has no value. Set it: {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise Refused(f"{error.full_key}: {first_line(error)}") from None
    config = masks.revealed(without_unused_keys(with_moved_targets(config)))
    masks.refuse_masks(config)
    masks.find(config)  # so that no message shows one
    check_keys(config)
    _complete_early_stop(config)
    _check_callbacks(config)
    _check_logger(config)
    _check_values(config)
    if config["logger"].get("kind") == "wandb":
        _check_wandb_labels(config["logger"])
    _absolute_paths(config)
    _check_paths(config)
    _settle_monitors(config)
    return config


def check_keys(config: Config) -> None:
    keys = schema.KEYS | (schema.EVAL_KEYS if "ckpt" in config else {})
    open_sections = list(schema.OPEN_SECTIONS)
    if schema.has_own_logger(config):
        open_sections.append("logger")
    flat = flatten(without_unused_keys(config))
    open_keys = [key for key in flat if "." in key and key.partition(".")[0] in open_sections]
    for key, value in flat.items():
        if key in keys or key in open_keys or key == schema.FREE_SECTION:
            continue
        if key in ("early_stop", "callbacks") and not value:
            continue
        extras.require_for(key)
        if key.partition(".")[0] in schema.OVERLAYS:
            raise missing_header(key.partition(".")[0])
        if key in open_sections or any(known.startswith(f"{key}.") for known in keys):
            raise Refused(f"{key} must be a section with keys of its own, not {shown(value)}.")
        raise unknown_key(key, [*keys, *open_keys])


def missing_header(group: str) -> Refused:
    return Refused(f"A file in {group}/ must have `# @package _global_` as its very first line.")


def unknown_key(key: str, known: Iterable[str], advice: str = "") -> Refused:
    section, _, name = key.rpartition(".")
    known = [each for each in known if each not in (key, key.partition(".")[0])]
    same_name = [each for each in known if each.rpartition(".")[2] == name]
    hint = f" Did you mean {same_name[0]}?" if len(same_name) == 1 else did_you_mean(key, known)
    if section == "trainer":
        advice = NEW_TRAINER_KEY.format(name=name)
    return Refused(f"Unknown key {key}.{hint}\n{advice}".rstrip())


def missing_key(key: str) -> Refused:
    file = "Give it a default in conf/trainer/default.yaml, or set" if "trainer." in key else "Set"
    return Refused(f"The config has no {key}. {file} it: +{key}=...")


def _complete_early_stop(config: Config) -> None:
    """An experiment may set only some of its keys."""
    if config.get("early_stop"):
        defaults = asdict(EarlyStopConfig()) | {"mode": None}
        stop = config["early_stop"] = defaults | config["early_stop"]
        stop["mode"] = stop["mode"] or _default_mode("early_stop", stop["monitor"])


def _check_callbacks(config: Config) -> None:
    for name, section in schema.callbacks(config).items():
        key = f"callbacks.{name}"
        if not isinstance(section, dict):
            raise Refused(
                f"{key} must be a section, not {shown(section)}. Each callback has a name of its "
                "own: callbacks.NAME._target_ and callbacks.NAME.every."
            )
        if not re.fullmatch(r"[\w-]+", str(name)):
            raise Refused(f"{key} needs another name. Use letters, digits, _ and -.")
        if name == "train" or is_held_out(str(name)):
            raise Refused(f"{key} needs another name: {name}/ is for the metrics of a split.")
        if "every" not in section:
            raise Refused(f"{key} does not say how often it runs. Set +{key}.every=STEPS.")
        values.Rule(Count).check(f"{key}.every", section["every"])


def _check_logger(config: Config) -> None:
    logger = config.get("logger") or {}
    if schema.has_own_logger(config):
        if logger.pop("kind", "none") != "none":
            raise Refused(
                "logger._target_ was set on top of a built-in logger, and a run has only one. "
                "Add logger=none, or give your logger a file of its own in conf/logger/."
            )
    elif logger.get("kind", "none") not in get_args(schema.KEYS["logger.kind"].annotation):
        raise Refused(
            f"There is no built-in logger named {logger['kind']}. To use your own, set "
            "logger._target_ in place of logger.kind: see docs/extending.md."
        )


def _check_wandb_labels(logger: Config) -> None:
    """W&B would find these only once the ranks are up, and the run would go without it."""
    project = str(logger.get("project") or "")
    if len(project) > 128 or set(project) & set("/\\#?%:"):
        team = " A team's name goes in logger.entity." if "/" in project else ""
        raise Refused(
            f"logger.project (or WANDB_PROJECT) is {project}, but W&B takes at most 128 "
            f"characters, and none of / \\ # ? % :.{team}"
        )
    for tag in logger.get("tags", ()):
        if len(tag) > 64:
            raise Refused(f"logger.tags has {tag}, but W&B takes at most 64 characters in a tag.")


@cache  # one command may check many configs
def _rule_for(name: str) -> values.Rule:
    return values.Rule((schema.KEYS | schema.EVAL_KEYS)[name].annotation)


def _check_values(config: Config) -> None:
    flat = flatten(config)
    for name, key in (schema.KEYS | schema.EVAL_KEYS).items():
        if name.startswith("logger.") and schema.has_own_logger(config):
            continue
        if name in flat:
            _rule_for(name).check(name, flat[name])
        elif key.required:
            raise missing_key(name)
    if not any(map(config["trainer"].get, schema.LENGTHS)):
        raise Refused("The run has no length. Set trainer.max_epochs or trainer.max_steps.")


def _absolute_paths(config: Config) -> None:
    """So that the run can be resumed and evaluated from any folder."""
    for section, name in (("model", "name"), ("data", "tokenizer")):  # a hub name, or a folder
        folder = Path(str(config[section].get(name))).expanduser()
        if any(
            (folder / file).is_file()
            for file in ("config.json", "tokenizer_config.json", "adapter_config.json")
        ):
            config[section][name] = str(folder.resolve())
    for key in schema.PATHS:
        section, _, name = key.rpartition(".")
        holder = config[section] if section else config
        value = holder.get(name)
        if type(value) not in (str, int) or value == "" or "://" in str(value):
            continue
        if configs.RUN_DIR in str(value):
            holder[name] = None if key == "run_dir" else value
            continue
        path = Path(str(value)).expanduser()
        if name == "labels" and not path.exists():
            path = Path(holder.get("root") or "", path)  # a table often lies among its images
            if not path.exists() and not path.suffix:
                continue  # someone's own data, where `labels` is no file
        holder[name] = str(path.resolve())


def _check_paths(config: Config) -> None:
    data = config["data"]
    for name in ("root", "labels"):
        value = data.get(name)
        absent = isinstance(value, str) and value.startswith("/") and not Path(value).exists()
        if absent and not data.get("download"):
            downloads = "mirror" in data or "cifar10" in str(data.get("_target_"))
            hint = " To download into a new folder, create it first." if downloads else ""
            raise Refused(f"data.{name} {value} does not exist. Check the path.{hint}")
    resuming = config["resume"] or (config["run_dir"] and RunFolder(config["run_dir"]).saved())
    if config["init_from"] and not resuming and "ckpt" not in config:
        find_checkpoint(config["init_from"])


def _settle_monitors(config: Config) -> None:
    checkpoint = config["checkpoint"]
    followed = config.get("early_stop") or {"monitor": "val/loss", "mode": "min"}
    checkpoint["monitor"] = checkpoint["monitor"] or followed["monitor"]
    if checkpoint["monitor"] == followed["monitor"]:
        checkpoint["mode"] = checkpoint["mode"] or followed["mode"]
    checkpoint["mode"] = checkpoint["mode"] or _default_mode("checkpoint", checkpoint["monitor"])


def _default_mode(section: str, monitor: str) -> str:
    if usual_mode(str(monitor)) == "max":
        raise Refused(
            f"{section}.monitor is {monitor}, and by default the lowest value would win. "
            f"Set {section}.mode=max."
        )
    return "min"
