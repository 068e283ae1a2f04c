"""Sweeps: every trial has its own ranks and folder, and the same command picks up where it left."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.types import Override
from hydra.types import RunMode

from ...utils import signals
from ...utils.errors import Refused, RunFailed
from ...utils.logging.console import complain, say
from ...utils.run_folder import RunFolder
from ..config.composing import Composer, given, lines, parse
from ..jobs.request import Request
from ..launch import imports, naming
from ..launch.rank_info import find_rank_info
from ..report import sweep_table
from . import prepare

TRIAL_LIMIT = 1000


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


def run(composer: Composer, overrides: Sequence[Override], command: str) -> None:
    if find_rank_info() is not None:
        raise Refused(
            "A sweep starts its own ranks. Run it without torchrun, or with launcher=slurm."
        )
    if given(overrides, "resume") is not None:
        raise Refused("To continue a sweep, give the same command again, with the same run_dir.")
    settings = composer.with_hydra(overrides, RunMode.MULTIRUN)
    named = settings.run_dir
    folder = Path(str(named)).expanduser().resolve() if named else naming.new_folder("_sweep")
    if RunFolder(folder).record.exists() or folder.is_file():
        raise Refused(f"{folder} is not a sweep's folder. Choose another run_dir.")
    sweep = Sweep(composer, folder, command if named else f"{command} run_dir={folder}")
    overrides = [each for each in overrides if each.key_or_group != "run_dir"]
    try:
        if "BasicSweeper" in settings.hydra.sweeper._target_:
            sweep.grid([*composer.swept_in_files(settings, overrides), *overrides])
        else:
            from .search import search

            search(sweep, overrides, settings)
    except KeyboardInterrupt:
        say(f"The sweep was stopped. Continue it with: {sweep.command}")
        raise
    finally:
        sweep_table.refresh(folder)
    sweep.finish()


class Sweep:
    def __init__(self, composer: Composer, folder: Path, command: str) -> None:
        self.composer, self.folder, self.command = composer, folder, command
        self.failed: list[str] = []
        self.queued = False
        self._preflighted: set[str] = set()

    def grid(self, overrides: Sequence[Override]) -> None:
        swept, count = [], 1
        for each in overrides:
            if each.is_sweep_override():
                if not each.is_discrete_sweep():
                    raise Refused(f"{each.input_line} is a range to search. Add sweep=optuna.")
                swept.append(each.get_key_element())
                count *= len(list(islice(each.sweep_string_iterator(), TRIAL_LIMIT + 1)))
        if count > TRIAL_LIMIT:
            raise Refused(
                f"This sweep has over {TRIAL_LIMIT} trials, which is the limit. Split it."
            )
        trials = {}
        for combination in BasicSweeper.split_arguments(list(overrides), None)[0]:
            request, values = self.prepare(combination, swept)
            trials[request.config["run_dir"]] = request, values
        for request, values in trials.values():
            self.enrol(request, values)
        waiting = [request for request, _ in trials.values()]
        if waiting[0].config["launcher"]["kind"] == "slurm":
            self._submit(waiting)
            return
        for number, request in enumerate(waiting, 1):
            self.try_out(request, f"{number}/{len(waiting)}")

    def prepare(self, texts: Sequence[str], swept: Sequence[str]) -> tuple[Request, dict[str, Any]]:
        """Checks one trial, and returns it with the values that set it apart."""
        overrides = parse(texts)
        values = {o.key_or_group: o.value() for o in overrides if o.get_key_element() in swept}
        try:
            node = self.composer.compose(overrides)
            node.run_dir = str(self.folder / _name(values))
            if "group" in node.logger and node.logger.group is None:
                node.logger.group = self.folder.name
            with imports.heavy():
                request = prepare.make("train", node, self.command)
            self._preflight(request)
        except Refused as error:
            which = " ".join(lines([o for o in overrides if o.key_or_group in values]))
            raise Refused(f"In the trial {which}: {error}") from None
        return replace(request, resume_command=""), values

    def _preflight(self, request: Request) -> None:
        from ..jobs.preflight import run_preflight

        config = request.config
        sections = ("data", "model", "task", "checkpoint", "early_stop", "schedule", "init_from")
        set_up = json.dumps([config.get(section) for section in sections])
        fresh = not RunFolder(config["run_dir"]).saved()
        if fresh and set_up not in self._preflighted and config["launcher"].get("rehearse", True):
            self._preflighted.add(set_up)
            run_preflight(config)

    def enrol(self, request: Request, values: dict[str, Any]) -> None:
        sweep_table.note(
            self.folder, Path(request.config["run_dir"]).name, overrides=values, error=None
        )

    def try_out(self, request: Request, label: str) -> float | None:
        """Runs one trial, and returns its best validation score."""
        from ..launch.start import start

        folder = RunFolder(request.config["run_dir"])
        say(f"\n=== Trial {label}: {folder.path.name}")
        try:
            start(request, apart=True)  # a crash in one trial must not take the sweep with it
        except (Refused, RunFailed) as error:
            complain(f"Error: {error}")
            self.failed.append(folder.path.name)
            sweep_table.note(self.folder, folder.path.name, error=str(error))
        signals.stop_deferring()
        best = sweep_table.final_best(folder)
        return best["value"] if best else None

    def _submit(self, trials: Sequence[Request]) -> None:
        from ..jobs.resuming import inspect
        from ..launch import slurm

        left = [t for t in trials if not inspect(RunFolder(t.config["run_dir"]), t.config).done]
        if left:
            slurm.submit_all(left, self.folder, array=True)
            self.queued = True

    def finish(self) -> None:
        if not self.queued:
            say(f"\n{sweep_table.ranking(self.folder)}")
        say(f"Every trial has a row in {self.folder / sweep_table.TABLE}")
        if self.failed:
            raise RunFailed(f"{len(self.failed)} of the trials failed: {', '.join(self.failed)}")


def _name(values: dict[str, Any]) -> str:
    """Follows from the values, not from their order, so a sweep can grow."""
    exact = "_".join(f"{key}-{value}" for key, value in sorted(values.items())) or "trial"
    plain = re.sub(r"[^\w.+-]", "-", exact, flags=re.ASCII)[:100]
    return plain if plain == exact else f"{plain}_{hashlib.sha256(exact.encode()).hexdigest()[:6]}"
