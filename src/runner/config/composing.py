"""Composes a config with Hydra, from conf/ or on top of a stored run, and words its errors."""

import os
import re
import shutil
import sys
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml
from hydra import version
from hydra.core.config_search_path import ConfigSearchPath, SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.utils import setup_globals
from hydra.errors import HydraException, MissingConfigException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from ... import extras, kept_code
from ...utils.errors import Refused, did_you_mean, first_line
from ...utils.logging.console import warn
from ...utils.project import PACKAGE, ROOT
from ...utils.trees import flatten
from .. import config as configs
from . import PLAN_KEYS, Config, hydra_conventions, hydra_private, masks, schema
from .checks import missing_header, missing_key, unknown_key
from .hydra_private import (
    ConfigLoader,
    apply_overrides,
    create_config_search_path,
    keep_hydra_section,
)


def parse(overrides: Sequence[str]) -> list[Override]:
    return [_parse_one(text) for text in overrides]


@cache  # parsing is slow, and the runs of one command share most overrides
def _parse_one(text: str) -> Override:
    parser = OverridesParser.create()
    key, equals, value = text.partition("=")
    is_path = key in schema.PATHS and '"' not in value
    try:
        (override,) = parser.parse_overrides([text])
        if not (is_path and isinstance(override.value(), int | float)):
            return override
    except HydraException:
        if not is_path:
            hint = f"""Quote it twice: '{key}="..."'""" if equals else "Write key=value."
            raise Refused(f"Hydra cannot read the override {text}. {hint}") from None
    # A path stays as it was typed, with its accents and brackets, and even if it is `1e-3`.
    return parser.parse_overrides([f'{key}="{value}"'])[0]


def given(overrides: Sequence[Override], key: str) -> Any:
    """The last value that the overrides give `key`."""
    values = [each.value() for each in overrides if each.key_or_group == key]
    return values[-1] if values else None


def _refuse_absent_extras(overrides: Sequence[Override]) -> None:
    for each in overrides:
        extras.require_for(each.key_or_group)
        extras.require_for(str(each.input_line).lstrip("+"))


def _turning_early_stop_off(overrides: Sequence[Override]) -> list[Override]:
    """Hydra would look for the group's option, but an experiment may just have set the keys."""
    last = [each for each in overrides if each.key_or_group == "early_stop"][-1:]
    return [each for each in last if each.is_delete() or each.value() is None]


def lines(overrides: Sequence[Override]) -> list[str]:
    return [str(each.input_line) for each in overrides]


def _as_at_first_start(folder: Path) -> Path:
    """A folder of configs. A job that has started again gets those that it has kept."""
    archive = kept_code.in_use()
    kept = [path for path in archive.names if path.is_relative_to(folder)] if archive else []
    if not (archive and kept):
        return folder
    unpacked = Path(tempfile.mkdtemp())  # Hydra reads only files. No one else may read this folder
    weakref.finalize(archive, shutil.rmtree, unpacked, ignore_errors=True)
    for path in kept:
        target = unpacked / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(archive.read(path))
    return unpacked


def add_extras(search: ConfigSearchPath) -> None:
    """Lets Hydra find each extra's own options. Their keys become the config named `extras`."""
    folders = [_as_at_first_start(extras.HERE / name / "conf") for name in extras.present()]
    for folder in filter(Path.is_dir, folders):
        search.append("extras", f"file://{folder}", SearchPathQuery(provider="main"))
    keys = [OmegaConf.load(file) for folder in folders for file in folder.glob("keys.yaml")]
    merged = OmegaConf.merge({}, *keys)
    ConfigStore.instance().store("extras", merged, package="_global_", **hydra_private.REPLACING)


@dataclass(frozen=True)
class Composer:
    config_dir: str | None = None  # the user's own configs, and modules
    config_name: str = "train"

    @cached_property
    def loader(self) -> ConfigLoader:
        if hydra_private.IS_1_3:
            version.setbase("1.3")
        setup_globals()
        search = create_config_search_path(str(_as_at_first_start(ROOT / "conf")))
        add_extras(search)
        self.make_modules_importable()
        if self.config_dir is not None:
            folder = Path(self.config_dir).resolve()
            if not folder.is_dir():
                raise Refused(f"--config-dir {folder} is not a folder.")
            own = f"file://{_as_at_first_start(folder)}"
            search.prepend("command-line", own, SearchPathQuery(provider="schema"))
        return ConfigLoader(search)

    def make_modules_importable(self) -> None:
        homes = [Path.cwd()]
        if self.config_dir is not None:
            homes += [Path(self.config_dir).resolve(), Path(self.config_dir).resolve().parent]
        sys.path += [str(home) for home in homes if str(home) not in sys.path]

    def is_group(self, override: Override) -> bool:
        name = override.key_or_group
        return self.loader.repository.group_exists(name) and not isinstance(override.value(), dict)

    def with_hydra(self, overrides: Sequence[Override], mode: RunMode = RunMode.RUN) -> DictConfig:
        """The composed config, still with Hydra's own section."""
        _refuse_absent_extras(overrides)
        for each in overrides:
            if each.key_or_group in ("hydra.run.dir", "hydra.sweep.dir"):
                raise Refused(f"{each.key_or_group} has no effect here. Set run_dir instead.")
            if each.key_or_group == "hydra/launcher" and "slurm" in str(each.value()):
                raise Refused(hydra_conventions.USE_OUR_LAUNCHER)
        off = _turning_early_stop_off(overrides)
        with self.in_plain_words(overrides):
            others = lines([each for each in overrides if each not in off])
            node = self.loader.load_configuration(self.config_name, others, mode)
        if off:
            with open_dict(node):
                node.pop("early_stop", None)
        project = os.environ.get("WANDB_PROJECT")
        if project and given(overrides, "logger.project") is None:
            with suppress(OmegaConfBaseException):  # another logger
                if node.logger.kind == "wandb" and node.logger.project == PACKAGE:
                    node.logger.project = project
        return node

    def compose(self, overrides: Sequence[Override]) -> DictConfig:
        return self.for_job(self.with_hydra(overrides))

    def asks_for_multirun(self, overrides: Sequence[Override]) -> bool:
        """A config may set `hydra.mode`, in place of the flag."""
        single = [each for each in overrides if not each.is_sweep_override()]
        if self.with_hydra(single).hydra.mode == RunMode.MULTIRUN:
            return True
        for each in overrides:
            if each.is_sweep_override():
                quoted = f"""'{each.key_or_group}="{str(each.input_line).partition("=")[2]}"'"""
                raise Refused(
                    f"{each.input_line} names several values. Add -m for the extra `sweeps`, or "
                    f"write {quoted}."
                )
        return False

    def for_job(self, node: DictConfig, number: int = 0) -> DictConfig:
        hydra_conventions.fill_in(node.hydra, number)
        keep_hydra_section(node)
        return node

    def warn_of_hydra_settings(self, settings: DictConfig) -> None:
        """`settings` is from `with_hydra`."""
        usual: Any = self.loader.repository.load_config("hydra/job_logging/default")
        for notice in hydra_conventions.notices(settings, OmegaConf.to_container(usual.config)):
            warn(notice)

    def on_top_of(self, stored: Config, overrides: Sequence[Override]) -> DictConfig:
        """A stored config with overrides. A group's option replaces its whole section."""
        _refuse_absent_extras(overrides)
        for each in overrides:
            if each.is_sweep_override():
                raise Refused(f"{each.input_line} names several values. Give one.")
        groups = [each for each in overrides if self.is_group(each)]
        plain: Any = OmegaConf.to_container(self.compose([]))
        chosen: Any = OmegaConf.to_container(self.compose(groups)) if groups else plain
        stored = masks.revealed(stored, lambda: chosen) | {"trust": False}
        # Keys that came after the run was stored get their defaults.
        stored_whole = (*schema.TARGET_SECTIONS, "early_stop", "callbacks")
        defaults = {key: value for key, value in plain.items() if key not in stored_whole}
        defaults["data"] = {key: plain["data"][key] for key in PLAN_KEYS if key in plain["data"]}
        for name in ("logger", "launcher"):
            if "kind" not in stored[name] or stored[name]["kind"] != plain[name].get("kind"):
                del defaults[name]
        node = OmegaConf.create(defaults)
        node.merge_with(OmegaConf.to_container(configs.as_node(stored)))
        for each in groups:
            if each.is_delete() or each.value() is None:
                node.pop(each.key_or_group, None)
            elif each.key_or_group in chosen:
                node[each.key_or_group] = chosen[each.key_or_group]
        for key, (_, value) in configs.differences(plain, chosen).items():
            if key in flatten(chosen):
                OmegaConf.update(node, key, value, merge=False)
        OmegaConf.set_struct(node, True)
        values = [each for each in overrides if not self.is_group(each)]
        with self.in_plain_words(overrides, list(flatten(stored))):
            apply_overrides(values, node)
        return node

    @contextmanager
    def in_plain_words(
        self, overrides: Sequence[Override], keys: Sequence[str] = ()
    ) -> Iterator[None]:
        try:
            yield
        except MissingConfigException as error:
            group, _, name = str(error.missing_cfg_file).rpartition("/")
            if group == "hydra/launcher" and "slurm" in name:
                raise Refused(hydra_conventions.USE_OUR_LAUNCHER) from None
            extras.require_for(f"{group}={name}")
            options = error.options or []
            missing = f"There is no {group or 'config'} named {name}.{did_you_mean(name, options)}"
            choices = f" There are: {', '.join(options)}." if options else ""
            raise Refused(missing + choices) from None
        except (yaml.YAMLError, UnicodeError) as error:
            raise Refused(f"A config file is not valid YAML in UTF-8: {error}") from None
        except (HydraException, OmegaConfBaseException, ValueError, OSError) as error:
            raise self._explain(error, overrides, keys) from None

    def _explain(
        self, error: Exception, overrides: Sequence[Override], keys: Sequence[str]
    ) -> Refused:
        for group in schema.OVERLAYS:
            if f"@{group}." in str(error):
                return missing_header(group)
        found = re.match(r"Could not override '([^']+)'.\nTo append to your config use", str(error))
        if found is None:
            cause = f"\n{first_line(error.__cause__)}" if error.__cause__ else ""
            return Refused(f"{error}{cause}".strip())
        key = found[1]
        if key.startswith("early_stop."):
            if key in schema.KEYS:
                return Refused(
                    f"{key} needs early stopping. Add +early_stop=loss or +early_stop=accuracy."
                )
        elif key in schema.KEYS and key.partition(".")[0] in ("logger", "launcher"):
            return Refused(f"{key} does not belong to the chosen {key.partition('.')[0]}=.")
        elif key in schema.KEYS:
            return missing_key(key)
        if not keys:
            groups = [o for o in overrides if self.is_group(o) and not o.is_sweep_override()]
            keys = list(flatten(OmegaConf.to_container(self.compose(groups))))  # type: ignore[arg-type]
        known = dict.fromkeys([*keys, *schema.KEYS, *self.loader.list_groups("")])
        advice = ""
        if key.partition(".")[0] in schema.OPEN_SECTIONS or key == "logger._target_":
            advice = f"To add a key that the YAML file lacks, write +{key}=..."
        return unknown_key(key, known, advice)
