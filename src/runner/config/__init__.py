"""A run's config as plain data: all resolved, except for `${pkg:...}` and the run's folder."""

import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import omegaconf
from omegaconf import DictConfig, OmegaConf

from ... import extras
from ...utils import files
from ...utils.project import PACKAGE
from ...utils.trees import flatten, tree_map
from . import masks
from .upgrading import upgraded

Config = dict[str, Any]
# These stand in `data`, but are not for its target.
PLAN_KEYS = ("batch_size", "eval_batch_size", "num_workers", "skip_unreadable")
ORDER_KEYS = ("sampler", "batch_sampler", "batch_sizes")  # the same
SCHEDULER_KEYS = ("warmup_steps", "monitor")  # the same, beside one of torch's schedulers
RUN_DIR = "${hydra:runtime.output_dir}"  # stays in the config, since a run's folder may move

# OmegaConf 2.4 has renamed it. Before that, the new name meant something else.
_register = "register_new_resolver" if omegaconf.__version__ < "2.4" else "register_resolver"
getattr(OmegaConf, _register)("pkg", lambda path: f"{PACKAGE}.{path}", replace=True)


def resolve(node: Any) -> Config:
    def portable(key: Any, text: str) -> str:
        package, _, path = text.partition(".")
        return f"${{pkg:{path}}}" if key.endswith("_target_") and package == PACKAGE else text

    return _map_texts(OmegaConf.to_container(node, resolve=True, throw_on_missing=True), portable)


def as_node(config: Mapping[str, Any]) -> DictConfig:
    """The config for Hydra, or for access by attribute. Resolved text stays as it is."""

    def escaped(key: Any, text: str) -> str:
        if key.endswith("_target_") or "${" not in text:
            return text
        # In front of "${", OmegaConf reads backslashes in pairs.
        *heads, tail = text.split("${")
        doubled = (head + "\\" * (len(head) - len(head.rstrip("\\"))) for head in heads)
        return "\\${".join([*doubled, tail])

    node = OmegaConf.create(_map_texts(dict(config), escaped))
    OmegaConf.set_struct(node, True)
    return node


def with_run_dir(value: Any, run_dir: str | Path | None) -> Any:
    """A config or one of its sections, as the user's code gets it."""
    return _map_texts(value, lambda _, text: text.replace(RUN_DIR, str(run_dir)))


def _map_texts(tree: Any, change: Callable[[str, str], str]) -> Any:
    return tree_map(lambda k, v: change(k, str(v)) if isinstance(v, str | Path) else v, tree)


def nested_targets(value: Any, key: str = "") -> Iterator[tuple[str, Config]]:
    """Every section that has a `_target_`, at any depth, with its key."""
    if isinstance(value, dict):
        if "_target_" in value:
            yield key, value
        for name, item in value.items():
            yield from nested_targets(item, f"{key}.{name}")
    elif isinstance(value, list):
        for place, item in enumerate(value):
            yield from nested_targets(item, f"{key}.{place}")


def find_targets(value: Any) -> list[str]:
    return [section["_target_"] for _, section in nested_targets(value)]


def settings(config: Config) -> dict[str, Any]:
    """The flat config, to compare runs by. An empty section is the same as none."""
    config = masks.without_secrets(config)
    flat = flatten({k: v for k, v in config.items() if v != {} and k != "trust"})
    return {key: each.off for key, each in extras.KEYS.items()} | flat


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    before, after = settings(old), settings(new)
    pairs = {key: (before.get(key), after.get(key)) for key in before | after}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def shown(value: Any) -> str:
    """A value as one would type it."""
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    return re.sub(r"^\$\{pkg:(.*)\}$", r"\1", str(value))


def quoted(text: str) -> str:
    """Text as the value of a Hydra override."""
    if re.fullmatch(r"[\w/.@+-]+", text, re.ASCII):
        return text
    return '"' + text.replace("${", "\\${").replace('"', '\\"') + '"'


def read(path: Path) -> Config:
    node: Any = OmegaConf.load(path)
    run_dir, node.run_dir = node.get("run_dir"), f"\\{RUN_DIR}"
    return upgraded(resolve(node) | {"run_dir": run_dir})


def write(path: Path, config: Config) -> None:
    """Without secrets, and with RUN_DIR as ${run_dir}, which plain OmegaConf can resolve."""
    escaped = OmegaConf.to_container(as_node(masks.masked(config)))
    linked = _map_texts(escaped, lambda _, text: text.replace(f"\\{RUN_DIR}", "${run_dir}"))
    files.write_text(path, OmegaConf.to_yaml(linked))
