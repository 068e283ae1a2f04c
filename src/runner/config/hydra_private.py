"""Every use of Hydra's private interface. If a new Hydra breaks one, mend it here.

Its public `compose` and `main` allow only one config folder and one job for each process.
"""

from collections.abc import Callable, Sequence
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl as ConfigLoader
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra._internal.utils import _locate as locate
from hydra._internal.utils import create_config_search_path
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

__all__ = ["ConfigLoader", "create_config_search_path", "locate"]


def apply_overrides(overrides: Sequence[Override], node: DictConfig) -> None:
    ConfigLoader._apply_overrides_to_config(list(overrides), node)


def combinations(overrides: Sequence[Override]) -> list[list[str]]:
    """The overrides of each trial in a grid."""
    return BasicSweeper.split_arguments(list(overrides), None)[0]


def run_sweeper(
    loader: ConfigLoader, config_name: str, trial: Callable[[Any], Any], overrides: list[str]
) -> None:
    Hydra(task_name="train", config_loader=loader).multirun(config_name, trial, overrides, False)
