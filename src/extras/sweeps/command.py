"""Runs a sweep, as a grid or as a search."""

from collections.abc import Sequence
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
from . import sweep_table
from .search import search
from .sweep import Sweep
from .trials import swept_in_files


def run(composer: Composer, overrides: Sequence[Override], server: ForkServer) -> None:
    if find_rank_info() is not None:
        raise Refused(
            "A sweep starts its own ranks. Run it without torchrun, or with launcher=slurm."
        )
    if given(overrides, "resume") is not None:
        raise Refused("To continue a sweep, give the same command again, with the same run_dir.")
    settings = composer.with_hydra(overrides, RunMode.MULTIRUN)
    _refuse_cluster_launcher(settings.hydra)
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
    is_grid = "BasicSweeper" in settings.hydra.sweeper["_target_"]
    sweep = Sweep(composer, folder, command, server, is_search=not is_grid, job=job)
    overrides = [each for each in overrides if each.key_or_group != "run_dir"]
    try:
        if is_grid:
            sweep.grid([*swept_in_files(settings, overrides), *overrides])
        else:
            search(sweep, overrides, settings)
    except KeyboardInterrupt:
        say(f"The sweep was stopped. Continue it with: {sweep.command}")
        raise
    finally:
        sweep_table.refresh(folder)
    sweep.finish()


def _refuse_cluster_launcher(hydra: DictConfig) -> None:
    """A sweep that is meant for the cluster must not run on the login node."""
    names = f"{hydra.runtime.choices['hydra/launcher']} {hydra.launcher['_target_']}"
    if "slurm" in names.lower():
        raise Refused(USE_OUR_LAUNCHER)
