"""Hands a sweep to a Hydra sweeper plugin, such as Optuna's, which picks each trial."""

import logging
import math
from collections.abc import Sequence

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig

from ...runner.config import quoted
from ...runner.config.composing import lines
from ...utils.errors import Refused
from ...utils.logging.console import say
from . import halving, sweep_table
from .composing import swept_in_files
from .hydra_private import run_sweeper
from .planning import Planner
from .status import status_of
from .sweep import Sweep
from .trials import Trial


def search(
    sweep: Sweep, planner: Planner, overrides: Sequence[Override], settings: DictConfig
) -> None:
    """With a seeded sampler, the same command proposes the same trials, and so skips the done."""
    space = [*swept_in_files(settings, overrides), *overrides]
    swept = [each.get_key_element() for each in space if each.is_sweep_override()]
    if not swept:
        raise Refused("There is nothing to search. Add a range: 'optimizer.lr=interval(1e-4,1e-2)'")
    example = _check_corners(planner, space, swept)
    if sweep.pool is None:
        raise Refused(
            "A search picks each trial from the ones before, so it cannot be a job array. "
            "Run it inside an allocation, with launcher=local."
        )
    sign = halving.sign(example)

    def score(batch: Sequence[Sequence[str]], first_number: int) -> list[float]:
        names: list[str | None] = []
        trials = []
        for number, texts in enumerate(batch, first_number):
            try:
                trials.append(planner.trial(texts, swept, number))
                names.append(trials[-1].name)
            except Refused as error:
                sweep.refused.append(str(error))
                names.append(None)
        if trials:
            sweep.run(trials)
        return [sign * (_cost(sweep.trials[name]) if name else math.inf) for name in names]

    plumbing = [
        f"hydra.sweep.dir={quoted(str(sweep.folder))}",
        "hydra.sweep.subdir=.",
        "hydra.output_subdir=null",
        "hydra.job.chdir=false",
        "hydra/launcher=basic",
        "hydra/job_logging=none",
        "hydra/hydra_logging=none",
        f"hydra.sweeper.direction={'maximize' if sign < 0 else 'minimize'}",
    ]
    if "n_jobs" in settings.hydra.sweeper:
        at_once = _batch_size(
            sweep, settings.hydra.sweeper.n_jobs, sweep.pool.room_for(example.config)
        )
        plumbing.append(f"hydra.sweeper.n_jobs={at_once}")
    if not sweep.halving:
        sweep.board.foreseen = settings.hydra.sweeper.get("n_trials", 0)
    logging.disable(logging.INFO)
    composer = planner.composer
    run_sweeper(composer.loader, composer.config_name, score, [*lines(overrides), *plumbing])


def _cost(trial: Trial) -> float:
    """A pruned trial counts with the best score that it got to."""
    counts = trial.is_done or status_of(trial.folder) == "pruned"
    return halving.cost(trial, math.inf) if counts and not trial.error else math.inf


def _batch_size(sweep: Sweep, n_jobs: int, room: int) -> int:
    """Each batch follows from the ones before. With another size, the proposals would change."""
    record = sweep_table.record(sweep.folder)
    size = record.get("proposed_at_once") or (n_jobs if n_jobs > 1 or record["trials"] else room)
    if size < room:
        say(f"This search proposes {size} trials at once, so no more than that run side by side.")
    sweep_table.note(sweep.folder, {}, proposed_at_once=size)
    return size


def _check_corners(planner: Planner, space: Sequence[Override], swept: Sequence[str]) -> Trial:
    """Checks every choice and both ends of every range, before the first trial starts."""
    options = [_corners(each) for each in space]
    for turn in range(max(map(len, options))):
        trial = planner.trial([texts[min(turn, len(texts) - 1)] for texts in options], swept, 0)
    return trial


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
