"""Takes a sweep's trials to their end. The same command picks up wherever it has left them."""

import sys
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from ...runner.config import Config
from ...runner.jobs import code_archive, existing_run, provenance
from ...utils import signals
from ...utils.errors import Failure, Interrupted, RunFailed, first_few
from ...utils.logging.console import number, say, short, warn
from ...utils.run_folder import DONE
from ...utils.secrets import redact
from . import halving, status, sweep_table
from .board import Board
from .halving import Halving
from .pool import Pool
from .trials import Options, Trial, setting_of

TABLE_SECONDS = 10  # between two writes of summary.csv, each of which reads every trial


class Sweep:
    def __init__(self, folder: Path, is_search: bool, asks_for_parallel: bool) -> None:
        self.folder, self.is_search, self.asks_for_parallel = folder, is_search, asks_for_parallel
        self.trials: dict[str, Trial] = {}  # by name
        self.refused: list[str] = []  # why, for each proposal of a search that could not be run
        self.pool: Pool | None = None  # None for a job array
        self.halving: Halving | None = None
        self.is_queued = False
        self._code: str | None = None  # the archive that all trials run
        self._table_written = 0.0

    def open(self, options: Options, config: Config) -> None:
        """With the first trial's config."""
        self.parallel, self.board = options.parallel, Board(is_shared=options.parallel != 1)
        if options.first_step:
            self.halving = Halving(options.first_step, options.factor)
        if config["launcher"]["kind"] != "slurm":
            self.pool = Pool(options.parallel)
            self.pool.warm_up(config)

    def close(self) -> None:
        if self.pool:
            self.pool.close()
        sweep_table.refresh(self.folder)

    def run(self, planned: Sequence[Trial]) -> None:
        """A search calls this for each batch that it proposes."""
        trials = self._admit(planned)
        rung = self.halving and self.halving.first_step
        while self.halving and rung and not all(each.is_done or each.error for each in trials):
            if not self.is_search and len({setting_of(each.values) for each in trials}) == 1:
                break  # there is nothing left to choose
            if not self._bring_to(trials, rung):
                return
            if all(each.is_done for each in trials) and not self.is_search:
                return
            trials, rung = self.halving.choose(trials, rung), rung * self.halving.factor
        self._train([each for each in trials if not (each.is_done or each.error)], pause=None)

    def _admit(self, planned: Sequence[Trial]) -> list[Trial]:
        new = {each.name: each for each in planned if each.name not in self.trials}
        if self.halving:
            self.halving.check([*new.values(), *self.trials.values()])
        if self.pool and self.board.is_shared and not self.trials:
            self._announce(self.pool, planned[0].config)
        self.trials |= new
        fields = {name: {"overrides": each.values, "error": None} for name, each in new.items()}
        sweep_table.note(self.folder, fields)
        self._pass_over([each for each in new.values() if each.is_done])
        return list({each.name: self.trials[each.name] for each in planned}.values())

    def _announce(self, pool: Pool, config: Config) -> None:
        room, threads = pool.room_for(config), pool.threads(config)
        where = f" on {len(pool.nodes)} nodes" if len(pool.nodes) > 1 else ""
        say(f"Sweep {short(self.folder)}")
        say(f"Up to {room} trials at once{where}, each with OMP_NUM_THREADS={threads}.")

    def _pass_over(self, done: Sequence[Trial]) -> None:
        changes: existing_run.Changes = {}
        for trial in done:
            changes |= trial.request.existing.changes if trial.request.existing else {}
        changes.pop("launcher.kind", None)
        if done:
            say(f"Nothing to train in {len(done)} of the trials: they are done.")
        if changes:
            warn(f"So these changes have no effect on them:{existing_run.listed(changes)}")

    def _bring_to(self, trials: Sequence[Trial], rung: int) -> bool:
        """Whether every trial has reached the rung, or has failed."""

        def behind() -> list[Trial]:
            return [
                each for each in trials if not (each.is_done or halving.has_reached(each, rung))
            ]

        if self.pool is None:
            for trial in behind():
                if status.status_of(trial.folder) == "failed":
                    trial.error = trial.folder.read_summary()["reason"]
        fresh = [each for each in behind() if not each.error]
        self._train(fresh, rung)
        # A trial that was killed by accident must not decide which settings go on.
        self._train([each for each in fresh if each.error], rung)
        late = [each.name for each in behind() if not each.error]
        if late and not self.is_queued:
            say(f"\nThese trials are not yet at step {rung}:{first_few(late)}")
        if late:
            say("For the next round, give the same command again once they have ended.")
        return not late

    def _train(self, trials: Sequence[Trial], pause: int | None) -> None:
        if not trials:
            return
        sweep_table.note(self.folder, {each.name: {"pause": pause} for each in trials})
        if self.pool is None:
            return self._submit(trials)
        self._keep_code(trials)
        self.board.brought += len(trials)
        with closing(self.board):
            for trial, failure in self.pool.run(trials, self.board):
                self._record(trial, failure)
        signals.raise_if_stopped()  # one that came too late for the trials still ends the sweep

    def _keep_code(self, trials: Sequence[Trial]) -> None:
        """All trials run today's code, whatever is edited while they wait."""
        if self._code is None:
            modules = sorted({path for each in trials for path in each.request.modules})
            request = replace(trials[0].request, modules=modules)
            if begun := next((each for each in trials if each.folder.saved()), None):
                code_archive.name_changed_files(begun.folder, sys.maxsize, request)
            archive = code_archive.keep(trials[0].folder, request, provenance.code_state())
            self._code = str(archive)
            code_archive.note_for_restarts(self._code)
        for trial in trials:
            trial.request = replace(trial.request, code=self._code)

    def _record(self, trial: Trial, failure: Failure | None) -> None:
        folder = trial.folder
        is_a_stop = isinstance(failure, Interrupted)
        trial.error = redact(str(failure)) if failure and not is_a_stop else None
        if isinstance(failure, RunFailed) and status.status_of(folder) == "killed":
            folder.mark(failure)
        summary = folder.read_summary()
        trial.is_done = not trial.error and summary.get("status") in DONE
        fields = {"error": trial.error, "threads": status.threads_of(folder)}
        sweep_table.note(self.folder, {trial.name: fields})
        self.board.report(trial, "failed" if trial.error else _outcome(trial))
        code_archive.note_for_restarts(self._code)  # a trial that is done has taken it away
        if time.monotonic() - self._table_written > TABLE_SECONDS:
            sweep_table.refresh(self.folder)
            self._table_written = time.monotonic()

    def _submit(self, trials: Sequence[Trial]) -> None:
        from ...runner.launch import slurm

        # The default of 1 is for one machine. A cluster starts as many as it has room for.
        is_limited = self.parallel != "auto" and (self.parallel != 1 or self.asks_for_parallel)
        array = f"0-{len(trials) - 1}" + (f"%{self.parallel}" if is_limited else "")
        slurm.submit_all([each.request for each in trials], self.folder, array=array)
        self.is_queued = True

    def finish(self) -> None:
        code_archive.note_for_restarts(None)
        if not self.is_queued:
            say(f"\n{sweep_table.ranking(self.folder)}")
            if self.halving:
                say(halving.savings(list(self.trials.values())))
        say(f"Every trial has a row in {self.folder / sweep_table.TABLE}")
        failed = [*self.refused, *(name for name, each in self.trials.items() if each.error)]
        if failed and not self.is_queued:
            raise RunFailed(f"{len(failed)} of the trials failed:{first_few(failed)}")


def _outcome(trial: Trial) -> str:
    summary, monitor = trial.folder.read_summary(), trial.config["checkpoint"]["monitor"]
    state, paused = status.status_of(trial.folder), status.at_pause(summary)
    if state == "interrupted" and paused:
        return f"paused at step {summary['step']}, with {monitor} {number(paused.get(monitor))}"
    best = summary.get("best") or {}
    score = f", best {monitor} {number(best['value'])}" if best.get("monitor") else ""
    return f"{state} at step {summary.get('step', 0)}{score}"
