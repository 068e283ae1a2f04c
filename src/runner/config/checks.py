"""Refuses a bad config before any rank starts. Nothing here imports torch."""

import importlib.util
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from omegaconf import DictConfig
from omegaconf.errors import MissingMandatoryValue, OmegaConfBaseException

from ...utils.errors import Refused, did_you_mean, first_line
from ...utils.rules import Rule, usual_mode
from ...utils.run_folder import RunFolder, find_checkpoint
from ...utils.secrets import holds_key
from .. import config as configs
from . import Config, flatten, schema, shown


def checked(node: DictConfig) -> Config:
    """The config as plain data, with absolute paths and the values that follow from others."""
    try:
        config = configs.resolve(node)
    except MissingMandatoryValue as error:
        raise Refused(f"{error.full_key} has no value. Set it: {error.full_key}=...") from None
    except OmegaConfBaseException as error:
        raise Refused(f"{error.full_key}: {first_line(error)}") from None
    check_keys(config)
    _complete_early_stop(config)
    _check_values(config)
    _absolute_paths(config)
    _check_paths(config)
    _settle_monitors(config)
    return config


def check_keys(config: Config) -> None:
    rules = schema.COMMON | (schema.EVAL_ONLY if "ckpt" in config else {})
    for key, value in flatten(config).items():
        section = key.partition(".")[0]
        free = section == schema.FREE_SECTION or (section in schema.TARGET_SECTIONS and "." in key)
        if free or key in rules or (key == "early_stop" and not value):
            continue
        if section in schema.OVERLAYS:
            raise missing_header(section)
        if any(known.startswith(f"{key}.") for known in rules) or key in schema.TARGET_SECTIONS:
            raise Refused(f"{key} must be a section with keys of its own, not {shown(value)}.")
        raise unknown_key(key, [*rules, *(k for k in flatten(config) if _is_target_key(k))])


def _is_target_key(key: str) -> bool:
    return key.partition(".")[0] in schema.TARGET_SECTIONS


def missing_header(group: str) -> Refused:
    return Refused(f"A file in {group}/ must have `# @package _global_` as its very first line.")


def unknown_key(key: str, known: Iterable[str]) -> Refused:
    known = [name for name in known if name not in (key, key.partition(".")[0])]
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    hint = f" Did you mean {same_leaf[0]}?" if len(same_leaf) == 1 else did_you_mean(key, known)
    return Refused(f"Unknown key {key}.{hint}")


def check_value(key: str, value: Any, rule: Rule) -> None:
    if not rule.accepts(value):
        given = repr(value) if isinstance(value, str) else shown(value)
        raise Refused(f"{key} must be {rule.wanted}, not {given}.")


def _complete_early_stop(config: Config) -> None:
    """An experiment may set only some of its keys."""
    if config.get("early_stop"):
        stop = config["early_stop"] = schema.EARLY_STOP_DEFAULTS | config["early_stop"]
        stop["mode"] = stop["mode"] or _default_mode("early_stop", stop["monitor"])


def _check_values(config: Config) -> None:
    flat = flatten(config)
    for key, rule in (schema.COMMON | schema.EVAL_ONLY).items():
        if key in flat:
            check_value(key, flat[key], rule)
        elif key in schema.REQUIRED:
            raise Refused(f"The config has no {key}. Set it: +{key}=...")
    for key, value in flat.items():
        if holds_key(repr(value)):
            raise Refused(f"{key} holds the W&B API key, and the config is stored. Take it out.")
    if not (config["trainer"]["max_steps"] or config["trainer"]["max_epochs"]):
        raise Refused("The run has no length. Set trainer.max_epochs or trainer.max_steps.")
    if config["logger"]["kind"] == "tensorboard" and not importlib.util.find_spec("tensorboard"):
        raise Refused("logger=tensorboard needs an extra: pip install '.[tensorboard]'")


def _absolute_paths(config: Config) -> None:
    """So that the run can be resumed and evaluated from any folder."""
    for key in schema.PATHS:
        section, _, name = key.rpartition(".")
        holder = config[section] if section else config
        value = holder.get(name)
        if type(value) not in (str, int) or value == "" or "://" in str(value):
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
            hint = " To download into a new folder, create it first." if "mirror" in data else ""
            raise Refused(f"data.{name} {value} does not exist. Check the path.{hint}")
    resuming = config["run_dir"] and RunFolder(config["run_dir"]).saved()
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
