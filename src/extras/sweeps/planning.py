"""Turns overrides into trials, and checks each of them before the first one starts."""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Override

from ...runner.cli import preparing
from ...runner.config import Config, checks, masks
from ...runner.config.composing import Composer, lines, parse
from ...runner.jobs.request import Request
from ...runner.launch import process
from ...utils import signals
from ...utils.errors import Refused
from ...utils.logging.console import say
from ...utils.logging.progress_bar import ProgressBar
from . import hydra_private, nodes
from .composing import TrialConfigs
from .trials import Options, Trial

TRIAL_LIMIT = 1000
MANY_TRIALS = 20


class Planner:
    def __init__(
        self,
        composer: Composer,
        folder: Path,
        command: str,
        job: dict[str, Any] | None,
        is_search: bool,
        on_first: Callable[[Options, Config], None],  # gets the first config, once it is checked
    ) -> None:
        self.composer, self.folder, self.command, self.job = composer, folder, command, job
        self.is_search, self.on_first = is_search, on_first
        self.configs = TrialConfigs(composer, folder)
        self.options: Options | None = None
        self._rehearsed: set[str] = set()

    def grid(self, overrides: Sequence[Override]) -> list[Trial]:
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
        combinations, trials = hydra_private.combinations(overrides), []
        if len(combinations) >= MANY_TRIALS:
            say(f"Checking all {len(combinations)} trials, before the first one starts.")
        with closing(ProgressBar(0, len(combinations))) as bar:
            for number, combination in enumerate(combinations):
                trials.append(self.trial(combination, swept, number))
                bar.show(len(trials), "trials checked")
        return trials

    def trial(self, texts: Sequence[str], swept: Sequence[str], number: int) -> Trial:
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
                request = self._request(checks.checked(node))
        except Refused as error:
            if not values:  # it is the only trial
                raise
            which = " ".join(lines([o for o in overrides if o.key_or_group in values]))
            raise Refused(f"In the trial {which}: {error}") from None
        return Trial(request, values, is_done=bool(request.existing and request.existing.done))

    def _request(self, config: Config) -> Request:
        options = Options.take_from(config)
        trainer, launcher = config["trainer"], config["launcher"]
        if options.parallel != 1 and trainer["gpus"] == "auto":
            trainer["gpus"] = 1
        if launcher["kind"] == "torchrun" and (options.parallel != 1 or options.first_step):
            raise Refused(
                "With launcher=torchrun, each node would decide for itself which trial is next. "
                "Use launcher=slurm, or leave launcher.parallel and halving out."
            )
        if self.options is None:
            self.options = options
            preparing.warn_of_ignored_keys(config)
            self.on_first(options, config)
        if options != self.options:
            raise Refused("launcher.parallel and halving are for the whole sweep. Give one value.")

        # This machine says nothing about other nodes, as when a job is submitted from it.
        is_elsewhere = launcher["kind"] == "local" and nodes.uses_srun(options.parallel)
        as_checked = config | {"launcher": launcher | {"kind": "slurm"}} if is_elsewhere else config
        with process.heavy_import():
            request = preparing.request("train", as_checked, self.command, "", self.job)
        request = replace(
            request,
            config=request.config | {"launcher": launcher},
            runs="extras.sweeps.job.TrialJob",
            code_folder=str(self.folder),
            config_dir=self.composer.config_dir,
        )
        self._rehearse(request, needs_scores=self.is_search or bool(options.first_step))
        return request

    def _rehearse(self, request: Request, needs_scores: bool) -> None:
        from ...engine.data import validation_splits
        from ...runner.build import rehearse

        config = request.config
        sections = ("data", "model", "task", "checkpoint", "early_stop", "schedule", "init_from")
        set_up = json.dumps([config.get(section) for section in (*sections, "callbacks")])
        fresh = not (request.existing and request.existing.resumable)
        if fresh and set_up not in self._rehearsed and config["launcher"].get("rehearse", True):
            self._rehearsed.add(set_up)
            data = rehearse(config)
            if needs_scores and data and not validation_splits(data):
                raise Refused("This sweep compares its trials, so it needs a validation set.")


def _name(values: dict[str, Any]) -> str:
    """Follows from the values, not from their order, so a sweep can grow."""
    exact = "_".join(f"{key}-{value}" for key, value in sorted(values.items())) or "trial"
    plain = re.sub(r"[^\w.+-]", "-", exact, flags=re.ASCII)[:100]
    return plain if plain == exact else f"{plain}_{hashlib.sha256(exact.encode()).hexdigest()[:6]}"
