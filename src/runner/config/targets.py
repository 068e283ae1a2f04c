"""Checks each `_target_` section against its target's signature. This imports the targets."""

import inspect
import types
import typing
from typing import Any

from hydra._internal.utils import _locate

from ...utils.errors import Refused, did_you_mean
from ...utils.project import PACKAGE
from ...utils.rules import FLAG, NULL, Rule
from .. import config as configs
from . import Config, schema, shown
from .checks import check_value, unknown_key

HYDRA_KEYS = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
PLAN_KEYS = [f"data.{key}" for key in configs.PLAN_KEYS]
PLAIN = {
    bool: FLAG,
    type(None): NULL,
    int: Rule("a whole number", lambda value: type(value) is int),
    float: Rule("a number", lambda value: type(value) in (int, float)),
    str: Rule("text", lambda value: isinstance(value, str)),
}


def check_targets(config: Config) -> None:
    for name in schema.TARGET_SECTIONS:
        if "_target_" not in config[name]:
            raise Refused(f"{name} has no _target_. Name the class or function that builds it.")
        _check_nested(name, config[name])


def _check_nested(key: str, value: Any) -> None:
    if isinstance(value, dict) and "_target_" in value:
        _check_section(key, value)
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_nested(f"{key}.{name}", item)


def _check_section(key: str, section: Config) -> None:
    target = _find(key, section["_target_"])
    try:
        parameters = inspect.signature(target, eval_str=True).parameters
    except NameError:  # annotations that only a type checker can read
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # a builtin with no signature
        return
    open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name, value in section.items():
        full = f"{key}.{name}"
        if name in HYDRA_KEYS or full in PLAN_KEYS:
            continue
        if name not in parameters and not open_ended:
            raise unknown_key(full, [*(f"{key}.{known}" for known in parameters), *PLAN_KEYS])
        # null leaves a model's or task's argument to the data.
        if name in parameters and not (value is None and key in ("model", "task")):
            rule = _rule(parameters[name].annotation)
            if rule is not None and not isinstance(value, dict):
                check_value(full, value, rule)


def _find(key: str, path: Any) -> Any:
    own = str(path).startswith("${pkg:")
    dotted = f"{PACKAGE}.{shown(path)}" if own else str(path)
    try:
        return _locate(dotted)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        module, _, name = dotted.rpartition(".")
        try:
            hint = did_you_mean(name, dir(_locate(module)))
            cause = ImportError(f"{module} has no {name}")
        except (ImportError, ValueError):
            hint = ""
        problem = f"{type(cause).__name__}: {cause}"
        raise Refused(f"{key}._target_ {dotted} cannot be imported ({problem}).{hint}") from None


def _rule(annotation: Any) -> Rule | None:
    """The rule that an annotation states, if it is a plain one."""
    origin, members = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return members[1] if isinstance(members[1], Rule) else _rule(members[0])
    if origin is list and (item := _rule(members[0])):
        return Rule(
            f"a list, each item {item.wanted}",
            lambda value: isinstance(value, list) and all(map(item.accepts, value)),
        )
    if origin in (typing.Union, types.UnionType):
        rule, *others = (_rule(member) for member in members)
        for other in others:
            rule = rule and other and rule | other
        return rule
    return PLAIN.get(annotation) if isinstance(annotation, type) else None
