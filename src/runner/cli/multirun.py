"""Decides whether a command is a sweep, and runs it as a grid or as a search."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import OmegaConf

from ...utils.errors import Refused
from ...utils.logging.console import say
from ...utils.run_folder import RunFolder
from ..config.composing import Composer, given
from ..config.hydra_conventions import refuse_cluster_launcher
from ..launch import naming
from ..launch.fork_server import ForkServer
from ..launch.rank_info import find_rank_info
from ..report import sweep_table
from .search import search
from .sweep import Sweep


def is_wanted(composer: Composer, overrides: Sequence[Override], flag: bool) -> bool:
    if flag or given(overrides, "resume") is not None:
        return flag
    single = [each for each in overrides if not each.is_sweep_override()]
    if composer.with_hydra(single).hydra.mode == RunMode.MULTIRUN:
        return True
    for each in overrides:
        if each.is_sweep_override():
            quoted = f"""'{each.key_or_group}="{str(each.input_line).partition("=")[2]}"'"""
            raise Refused(
                f"{each.input_line} names several values. Add -m to sweep, or write {quoted}."
            )
    return False


def run(
    composer: Composer, overrides: Sequence[Override], command: str, server: ForkServer
) -> None:
    if find_rank_info() is not None:
        raise Refused(
            "A sweep starts its own ranks. Run it without torchrun, or with launcher=slurm."
        )
    if given(overrides, "resume") is not None:
        raise Refused("To continue a sweep, give the same command again, with the same run_dir.")
    settings = composer.with_hydra(overrides, RunMode.MULTIRUN)
    refuse_cluster_launcher(settings.hydra)
    composer.warn_of_hydra_settings(settings)
    job = naming.recall_first_start(settings, is_sweep=True)
    named = settings.run_dir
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
            sweep.grid([*composer.swept_in_files(settings, overrides), *overrides])
        else:
            search(sweep, overrides, settings)
    except KeyboardInterrupt:
        say(f"The sweep was stopped. Continue it with: {sweep.command}")
        raise
    finally:
        sweep_table.refresh(folder)
    sweep.finish()
