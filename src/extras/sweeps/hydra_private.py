"""This extra's uses of Hydra's private interface. If a new Hydra breaks one, mend it here."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from unittest.mock import patch

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus

from ...runner.config.hydra_private import ConfigLoader


def combinations(overrides: Sequence[Override]) -> list[list[str]]:
    """The overrides of each trial in a grid."""
    return BasicSweeper.split_arguments(list(overrides), None)[0]


def run_sweeper(
    loader: ConfigLoader,
    config_name: str,
    score: Callable[[Sequence[Sequence[str]], int], list[float]],
    overrides: list[str],
) -> None:
    """`score` gets the overrides of each trial in a batch, and the number of the first."""

    def launch(batch: Sequence[Sequence[str]], initial_job_idx: int) -> list[JobReturn]:
        pairs = zip(batch, score(batch, initial_job_idx), strict=True)
        return [JobReturn(each, status=JobStatus.COMPLETED, _return_value=v) for each, v in pairs]

    # A sweeper hands its batches to a launcher, and Hydra takes those only from its own plugins.
    launcher = SimpleNamespace(launch=launch)
    with patch.object(Plugins.instance(), "instantiate_launcher", return_value=launcher):
        hydra = Hydra(task_name="train", config_loader=loader)
        hydra.multirun(config_name, lambda _: None, overrides, False)
