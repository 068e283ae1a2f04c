"""Runs a sweep, as a grid or as a search."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from ...runner.cli import hints
from ...runner.config.composing import Composer, given
from ...runner.config.hydra_conventions import USE_OUR_LAUNCHER
from ...runner.launch import naming
from ...runner.launch.fork_server import ForkServer
from ...runner.launch.rank_info import find_rank_info
from ...utils.errors import Refused
from ...utils.logging.console import say
from ...utils.run_folder import RunFolder
from .composing import swept_in_files
from .planning import Planner
from .search import search
from .sweep import Sweep


def run(composer: Composer, overrides: Sequence[Override], _server: ForkServer) -> None:
    if find_rank_info() is not None:
        raise Refused(
            "A sweep starts its own ranks. Run it without torchrun or srun, or with "
            "launcher=slurm. With sbatch, add launcher.parallel=auto to the command."
        )
    if given(overrides, "resume") is not None:
        raise Refused("To continue a sweep, give the same command again, with the same run_dir.")
    settings = composer.with_hydra(overrides, RunMode.MULTIRUN)
    _refuse_cluster_launcher(settings.hydra)
    if settings.hydra.runtime.choices.get("sweep") == "halving" and not _halves(settings):
        raise Refused("sweep=halving needs the step of its first choice: halving.first_step=100")
    composer.warn_of_hydra_settings(settings)
    job = naming.recall_first_start(settings, of_many_runs=True)
    named, command = settings.run_dir, hints.as_given()
    folder = (
        Path(str(named)).expanduser().resolve() if named else naming.folder_for_training("_sweep")
    )
    if RunFolder(folder).record.exists() or folder.is_file():
        raise Refused(f"{folder} is not a sweep's folder. Choose another run_dir.")
    if not named or OmegaConf.is_interpolation(settings, "run_dir"):
        command += f" run_dir={folder}"
    is_search = "BasicSweeper" not in settings.hydra.sweeper["_target_"]
    sweep = Sweep(folder, is_search, given(overrides, "launcher.parallel") is not None)
    planner = Planner(composer, folder, command, job, is_search, on_first=sweep.open)
    overrides = [each for each in overrides if each.key_or_group != "run_dir"]
    try:
        with closing(sweep):
            if is_search:
                search(sweep, planner, overrides, settings)
            else:
                sweep.run(planner.grid([*swept_in_files(settings, overrides), *overrides]))
    except KeyboardInterrupt:
        say(f"The sweep was stopped. Continue it with: {command}")
        raise
    sweep.finish()


def _halves(settings: DictConfig) -> bool:
    return OmegaConf.select(settings, "halving.first_step") is not None


def _refuse_cluster_launcher(hydra: DictConfig) -> None:
    """A sweep that is meant for the cluster must not run on the login node."""
    names = f"{hydra.runtime.choices['hydra/launcher']} {hydra.launcher['_target_']}"
    if "slurm" in names.lower():
        raise Refused(USE_OUR_LAUNCHER)
