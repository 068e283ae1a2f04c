"""Sweeps: every trial has its own ranks and folder, and the same command picks up where it left."""

import hashlib
import json
import os
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from ... import extras
from ...runner.cli import preparing
from ...runner.config import checks, masks
from ...runner.config.composing import Composer, lines, parse
from ...runner.jobs import code_archive
from ...runner.jobs.request import Request
from ...runner.launch import process
from ...runner.launch.fork_server import ForkServer
from ...utils import signals
from ...utils.errors import Refused, RunFailed
from ...utils.logging.console import complain, say
from ...utils.logging.progress_bar import ProgressBar
from ...utils.run_folder import RunFolder
from ...utils.secrets import redact
from . import hydra_private, sweep_table
from .trials import TrialConfigs

TRIAL_LIMIT = 1000
MANY_TRIALS = 20
Trial = tuple[Request, dict[str, Any]]  # with the values that set it apart


class Sweep:
    def __init__(
        self,
        composer: Composer,
        folder: Path,
        command: str,
        server: ForkServer,
        is_search: bool,
        job: dict[str, Any] | None,
    ) -> None:
        self.composer, self.folder, self.command = composer, folder, command
        self.server, self.is_search, self.job = server, is_search, job
        self.configs = TrialConfigs(composer, folder)
        self.failed: list[str] = []
        self.queued = self._has_warned = False
        self.code: str | None = None  # what the first trial has kept, and the others run too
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
        combinations = hydra_private.combinations(overrides)
        if len(combinations) >= MANY_TRIALS:
            say(f"Checking all {len(combinations)} trials, before the first one starts.")
        # The first may start the fork server, whose ranks must not inherit a progress bar.
        trials = [self.prepare(combinations[0], swept, 0)]
        with closing(ProgressBar(1, len(combinations))) as bar:
            for number, combination in enumerate(combinations[1:], 1):
                trials.append(self.prepare(combination, swept, number))
                bar.show(len(trials), "trials checked")
        self.register(trials)
        waiting = list({request.config["run_dir"]: request for request, _ in trials}.values())
        if waiting[0].config["launcher"]["kind"] == "slurm":
            self._submit(waiting)
            return
        for number, request in enumerate(waiting, 1):
            self.run_trial(request, f"{number}/{len(waiting)}")

    def prepare(self, texts: Sequence[str], swept: Sequence[str], number: int) -> Trial:
        """Checks one trial."""
        overrides = parse(texts)
        values = {o.key_or_group: o.value() for o in overrides if o.get_key_element() in swept}
        if masks.masked(values) != values:
            raise Refused("A sweep names its folders by its values, so it cannot vary a secret.")
        try:
            node = self.configs.compose(overrides, number)
            node.run_dir = str(self.folder / _name(values))
            if "group" in node.logger and node.logger.group is None:
                node.logger.group = self.folder.name
            with signals.interruptible():
                config = checks.checked(node)
                if not self._has_warned:
                    preparing.warn_of_ignored_keys(config)
                    self._has_warned = True
                os.environ.update(extras.variables(config))
                self.server.start_if_useful(config, apart=True)
                with process.heavy_import():
                    request = preparing.request("train", config, self.command, job=self.job)
                self._preflight(request)
        except Refused as error:
            which = " ".join(lines([o for o in overrides if o.key_or_group in values]))
            raise Refused(f"In the trial {which}: {error}") from None
        own: Any = {"code_folder": str(self.folder), "config_dir": self.composer.config_dir}
        return replace(request, runs="extras.sweeps.job.TrialJob", resume_command="", **own), values

    def _preflight(self, request: Request) -> None:
        from ...engine.data import validation_splits
        from ...runner.build import rehearse

        config = request.config
        sections = ("data", "model", "task", "checkpoint", "early_stop", "schedule", "init_from")
        set_up = json.dumps([config.get(section) for section in (*sections, "callbacks")])
        fresh = not (request.existing and request.existing.resumable)
        if fresh and set_up not in self._preflighted and config["launcher"].get("rehearse", True):
            self._preflighted.add(set_up)
            data = rehearse(config)
            if self.is_search and data and not validation_splits(data):
                raise Refused("A search needs a validation set to compare its trials. Give it one.")

    def register(self, trials: Sequence[Trial]) -> None:
        fields = {
            Path(request.config["run_dir"]).name: {"overrides": values, "error": None}
            for request, values in trials
        }
        sweep_table.note(self.folder, fields)

    def run_trial(self, request: Request, label: str) -> float | None:
        """Runs one trial, and returns its best validation score."""
        from ...runner.launch.start import start

        folder = RunFolder(request.config["run_dir"])
        launches = len(folder.launches())
        say(f"\n=== Trial {label}: {folder.path.name}")
        try:
            # In a process of its own: a crash in one trial must not take the sweep with it.
            start(replace(request, code=self.code), self.server, apart=True)
        except (Refused, RunFailed) as error:
            complain(f"Error: {error}")
            self.failed.append(folder.path.name)
            sweep_table.note(self.folder, {folder.path.name: {"error": redact(str(error))}})
        self.code = self.code or code_archive.kept_since(folder, launches)
        signals.raise_if_stopped()  # one that came too late for the trial still ends the sweep
        best = sweep_table.final_best(folder)
        return best["value"] if best else None

    def _submit(self, trials: Sequence[Request]) -> None:
        from ...runner.launch import slurm

        left = [trial for trial in trials if not (trial.existing and trial.existing.done)]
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
