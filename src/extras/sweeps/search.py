"""Hands a sweep to a Hydra sweeper plugin, such as Optuna's, which picks each trial."""

import logging
import math
from collections.abc import Sequence
from itertools import count

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from ...runner.config import quoted
from ...runner.config.composing import lines
from ...utils.errors import Refused
from .hydra_private import run_sweeper
from .sweep import Sweep
from .trials import swept_in_files


def search(sweep: Sweep, overrides: Sequence[Override], settings: DictConfig) -> None:
    """With a seeded sampler, the same command proposes the same trials, and so skips the done."""
    sweeper = settings.hydra.sweeper
    space = [*swept_in_files(settings, overrides), *overrides]
    swept = [each.get_key_element() for each in space if each.is_sweep_override()]
    if not swept:
        raise Refused("There is nothing to search. Add a range: 'optimizer.lr=interval(1e-4,1e-2)'")
    config = _check_corners(sweep, space, swept)
    if config["launcher"]["kind"] == "slurm":
        raise Refused(
            "A search picks each trial from the ones before, so it cannot be a job array. "
            "Run it inside an allocation, with launcher=local."
        )
    numbers, maximise = count(1), config["checkpoint"]["mode"] == "max"

    def trial(_: DictConfig) -> float:
        worst = -math.inf if maximise else math.inf
        try:
            hydra = HydraConfig.get()
            request, values = sweep.prepare(hydra.overrides.task, swept, hydra.job.num)
        except Refused as error:
            sweep.failed.append(str(error))
            return worst
        sweep.register([(request, values)])
        score = sweep.run_trial(request, f"{next(numbers)}/{sweeper.get('n_trials', '?')}")
        return worst if score is None else score

    plumbing = [
        f"hydra.sweep.dir={quoted(str(sweep.folder))}",
        "hydra.sweep.subdir=.",
        "hydra.output_subdir=null",
        "hydra.job.chdir=false",
        "hydra/launcher=basic",
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
        f"hydra.sweeper.direction={'maximize' if maximise else 'minimize'}",
    ]
    logging.disable(logging.INFO)
    composer = sweep.composer
    run_sweeper(composer.loader, composer.config_name, trial, [*lines(overrides), *plumbing])


def _check_corners(sweep: Sweep, space: Sequence[Override], swept: Sequence[str]) -> dict:
    """Checks every choice and both ends of every range, before the first trial starts."""
    options = [_corners(each) for each in space]
    for turn in range(max(map(len, options))):
        request, _ = sweep.prepare(
            [texts[min(turn, len(texts) - 1)] for texts in options], swept, 0
        )
    return request.config


def _corners(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return lines([override])
    if override.is_interval_sweep():
        interval = override.value()
        values = [interval.start, interval.end]  # type: ignore[union-attr]
    else:
        values = list(override.sweep_string_iterator())
        values = [values[0], values[-1]] if override.is_range_sweep() else values
    return [f"{override.get_key_element()}={value}" for value in values]
