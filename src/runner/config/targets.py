"""Checks each `_target_` section against its target's signature. This imports the targets."""

import inspect
from typing import Any

from ... import extras
from ...utils.errors import Refused, did_you_mean
from ...utils.metric_names import is_further_training, is_held_out
from ...utils.project import PACKAGE
from ...utils.rules import Index
from . import ORDER_KEYS, PLAN_KEYS, SCHEDULER_KEYS, Config, nested_targets, schema, shown, values
from .checks import unknown_key
from .hydra_private import locate

HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
# A target's `**held_out_sets` takes only datasets that are named val_*, test_* or train_*.
HELD_OUT_SETS = "held_out_sets"
OPTIONAL = {"transformers": "hf", "tensorboard": "tensorboard"}  # see pyproject.toml


def check_targets(config: Config) -> None:
    for key, section in schema.target_sections(config).items():
        if "ckpt" in config and key in ("optimizer", "schedule"):  # an evaluation builds neither
            continue
        if "_target_" not in section:
            raise Refused(f"{key} has no _target_. Name the class or function that builds it.")
        for inner_key, inner in nested_targets(section, key):
            _check_section(inner_key, inner)


def _check_section(key: str, section: Config) -> None:
    target = _find(key, section["_target_"])
    try:
        parameters = inspect.signature(target, eval_str=True).parameters
    except NameError:  # annotations that only a type checker can read
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # a builtin with no signature
        return
    others = [name for name, each in parameters.items() if each.kind is each.VAR_KEYWORD]
    named = [name for name in parameters if name not in others]
    ours = _keys_for_the_runner(key)
    if key == "schedule" and "optimizer" in named:
        ours = SCHEDULER_KEYS
    for name, value in section.items():
        if ours == SCHEDULER_KEYS and name == "warmup_steps":
            values.Rule(Index).check(f"{key}.{name}", value)
        if name in HYDRA_KEYS or name in ours:
            continue
        if name in named:
            _check_argument(key, name, value, parameters[name].annotation)
        elif not others or (others == [HELD_OUT_SETS] and not _is_held_out_set(name, value)):
            advice = ""
            if others and isinstance(value, dict):
                advice = "To score another dataset, name it val_NAME or test_NAME."
                advice += " To train on it too, name it train_NAME."
            elif key == "data" and _is_held_out_set(name, value):
                advice = "Further sets need data=dataset."
            elif ours == SCHEDULER_KEYS:
                advice = "For one of torch's schedulers, start from schedule=torch."
            known = [f"{key}.{each}" for each in (*named, *ours)]
            raise unknown_key(f"{key}.{name}", known, advice)


def _keys_for_the_runner(key: str) -> tuple[str, ...]:
    """They stand in the section, but its target does not get them."""
    if key == "data":
        return (*PLAN_KEYS, *ORDER_KEYS)
    if key.rpartition(".")[0] == "callbacks":
        return ("every",)
    return ()


def _is_held_out_set(name: str, value: Any) -> bool:
    return (is_held_out(name) or is_further_training(name)) and isinstance(value, dict | None)


def _check_argument(key: str, name: str, value: Any, annotation: Any) -> None:
    # In these sections, null leaves the argument to be filled in.
    filled_in = key in ("model", "task", "logger") or key.rpartition(".")[0] == "callbacks"
    if isinstance(value, dict) or (value is None and filled_in):
        return
    # Libraries often accept more than their `Literal` lists, so that is left to the target.
    if values.describe(annotation, choices=False):
        values.Rule(annotation).check(f"{key}.{name}", value)


def _find(key: str, path: Any) -> Any:
    own = str(path).startswith("${pkg:")
    dotted = f"{PACKAGE}.{shown(path)}" if own else str(path)
    try:
        return locate(dotted)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        module, _, name = dotted.rpartition(".")
        try:
            hint = did_you_mean(name, dir(locate(module)))
            cause = ImportError(f"{module} has no {name}")
        except (ImportError, ValueError):
            hint = ""
        if own and dotted.split(".")[1] == "extras":
            extras.require(dotted.split(".")[2], f"{key}._target_")
        if own and (group := OPTIONAL.get(getattr(cause, "name", ""))):
            raise Refused(f"{dotted} needs a package: pip install '.[{group}]'") from None
        problem = f"{type(cause).__name__}: {cause}"
        raise Refused(f"{key}._target_ {dotted} cannot be imported ({problem}).{hint}") from None
