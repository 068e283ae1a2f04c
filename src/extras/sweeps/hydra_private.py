"""This extra's uses of Hydra's private interface. If a new Hydra breaks one, mend it here."""

from collections.abc import Callable, Sequence
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.types import Override

from ...runner.config.hydra_private import ConfigLoader


def combinations(overrides: Sequence[Override]) -> list[list[str]]:
    """The overrides of each trial in a grid."""
    return BasicSweeper.split_arguments(list(overrides), None)[0]


def run_sweeper(
    loader: ConfigLoader, config_name: str, trial: Callable[[Any], Any], overrides: list[str]
) -> None:
    Hydra(task_name="train", config_loader=loader).multirun(config_name, trial, overrides, False)
