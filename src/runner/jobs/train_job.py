"""A training run on one rank: open the folder, build or restore, train, and test the best."""

import math
import shutil
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from ... import extras
from ...engine import loop, precision, weights
from ...engine.checkpoints import Checkpoints, best, read_on_all_ranks
from ...engine.data import test_splits
from ...engine.modes import eval_mode
from ...engine.state import State
from ...engine.stopping import StopDecision, StopSync
from ...engine.task import Task, has_export
from ...loading.workers import keeping_workers
from ...utils import activity, checkpoint_file, distributed, signals
from ...utils.errors import Failure, Interrupted, RunFailed
from ...utils.logging.console import muted, say, short, warn
from ...utils.run_folder import DONE, LAST, RunFolder
from .. import build, sections
from ..build import Components
from ..config import masks, schema
from ..sections import BUILDING
from ..training_data import for_training
from . import code_archive, messages, resuming, run_data
from .existing_run import ExistingRun
from .job import Job
from .records import Records
from .run_lock import check_shared
from .speed import Speedometer, observed


class TrainJob(Job):
    records: Records | None = None

    @property
    def logs_to_wandb(self) -> bool:
        return self.config["logger"].get("kind") == "wandb"

    def run(self) -> str:
        deadline = time.monotonic() + (self.trainer.max_time or math.inf)
        with signals.interruptible():  # there is nothing to save yet
            records = self.records = Records(self.request, self.describe_ranks())
            existing = records.open()
            self.config = records.config  # with rank 0's folder
            if existing.done:
                messages.already_done(records.folder, existing.changes)
                return str(records.folder.path)
            built, checkpoints = self._set_up(records, existing)
            messages.opening(self.config, records.ranks, built)
            records.start_logging(built.state.step, built.state.total)
        decision, timings = self._train(records, built, checkpoints, deadline)
        self._finish(records, built, decision, timings)
        return str(records.folder.path)

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        if self.records is not None:
            self.records.abandon(failure, arose_here)

    def _set_up(self, records: Records, existing: ExistingRun) -> tuple[Components, Checkpoints]:
        config, folder, timeout = self.config, records.folder, self.trainer.timeout
        check_shared(folder, timeout)
        activity.current.stacks = folder.live

        # Build everything, from the newest whole checkpoint if there is one.
        def survey() -> resuming.Survey:
            if existing.branches:
                return resuming.survey_branch_point(Path(config["resume"]))
            return resuming.survey(folder)

        found = distributed.on_rank_zero("reading checkpoints", survey)
        saved = read_on_all_ranks(found.newest, timeout) if found.newest else None
        with activity.slow(BUILDING):
            if saved:
                data, about_data = run_data.to_resume(config, saved, existing.changes)
            else:
                data, about_data = run_data.to_start(config)
            data = for_training(config, data)
        # Whatever opens a checkpoint must give the constructors the same values.
        lengths = {name: data.info[name] for name in build.LENGTHS}
        about_data = {**about_data, "info": about_data["info"] | lengths}
        offered = [extra.store(data, saved) for extra in extras.in_use(config)]
        stores = [store for store in offered if store]
        built = build.tried(config, data, self.device, saved)
        trained_in = precision.name(self.trainer, self.device)
        description = {"config": masks.masked(config), "data": about_data, "precision": trained_in}
        checkpoints = Checkpoints(schema.checkpoint(config), folder, description, timeout, stores)

        # Nothing can refuse the resume any more, so now the folder may change.
        state = built.state
        logged_until = state.step - state.owes_validation

        def take_over() -> list[int]:
            assert found.newest is not None
            if existing.branches:
                folder.rewind(logged_until, source=RunFolder(found.newest.parent.parent))
            resuming.repair(folder, found, state)
            checkpoints.tidy(state)
            messages.resuming(state, found.newest, existing.changes)
            code_archive.name_changed_files(
                RunFolder(found.newest.parent.parent), state.step, self.request
            )
            return state.kept

        if saved:
            records.begin(state.step, logged_until)
            messages.other_precision(self.trainer, self.device, saved)
            checkpoints.own_steps = {*saved["kept"], *saved["own_steps"]}
            state.kept = distributed.on_rank_zero("tidying the run folder", take_over)
            checkpoints.own_steps = set(state.kept)
        return built, checkpoints

    def _train(
        self, records: Records, built: Components, checkpoints: Checkpoints, deadline: float
    ) -> tuple[StopDecision | None, dict[str, Any]]:
        """Returns why the loop was stopped, if it was, and its timings."""
        state, learner, loggers = built.state, built.learner, records.loggers
        speedometer = Speedometer(built, loggers)
        stop_sync = self._stop_sync(state, deadline, checkpoints.config.interval)
        source = built.train_step.batches(built.data.splits["train"], state.step)
        batches = observed(source, state, speedometer)
        writing = checkpoints.leaving_no_thread()
        with writing, closing(batches), closing(built.train_step), keeping_workers():
            try:
                decision = loop.train(
                    self.trainer,
                    batches,
                    built.train_step,
                    built.callbacks,
                    built.validator,
                    state,
                    stop_sync,
                    checkpoints,
                    loggers,
                )
            except signals.CutShort:  # every rank waits for its next batch, so the state is whole
                warn(
                    f"The batch of step {state.step + 1} has not come, so the run stops before it."
                )
                if state.step == stop_sync.first_step:
                    raise Interrupted(signals.stop.number) from None
                decision = stop_sync.agree(state.step, learner.metrics.fetch())
                learner.skipped.agree()
                learner.synchronize(state.step)
                loggers.flush()
                checkpoints.save(state, learner)
            return decision, speedometer.finish(state.step)

    def _stop_sync(self, state: State, deadline: float, save_interval: float) -> StopSync:
        """A subclass may have further reasons to stop."""
        return StopSync(state.step, deadline, save_interval)

    def _finish(
        self,
        records: Records,
        built: Components,
        decision: StopDecision | None,
        timings: dict[str, Any],
    ) -> None:
        status, goal = built.state.outcome or "interrupted", built.state.goal
        if status in DONE and goal and not built.state.kept:
            raise RunFailed(
                f"No validation gave a finite {goal.monitor}, so there is no best checkpoint to "
                f"test. To score the last one: python src/eval.py ckpt={short(records.folder.path)}"
            )
        metrics = self._score_the_best(records, built) if status in DONE else {}
        skipped, last = built.learner.skipped, records.folder.checkpoints / LAST

        def hash_weights() -> str | None:
            if decision and decision.signal:  # there may be no time to read gigabytes
                return None
            return weights.short_hash(checkpoint_file.read(last, verify=False))

        further = dict(timings)
        if skipped.steps or skipped.samples:
            further["skipped"] = skipped.listed()
        records.close(
            status=status,
            reason=messages.reason(self.config, status, decision),
            best=best(built.state),
            metrics=metrics,
            weights_hash=distributed.on_rank_zero("hashing the weights", hash_weights),
            **further,
        )
        if decision and decision.signal:
            raise Interrupted(decision.signal)

    def _score_the_best(self, records: Records, built: Components) -> dict[str, float]:
        """The validation and test scores of the best checkpoint, which is also exported."""
        state, folder, splits = built.state, records.folder, test_splits(built.data)
        entry = best(state)
        assert entry is not None
        validated = state.validations.get(entry["step"], {})
        if not (splits or has_export(built.task)):
            return validated
        path = folder.path / entry["path"]
        with signals.interruptible():  # all is saved, so a signal may end the test at once
            task, saved = built.task, read_on_all_ranks(path, self.trainer.timeout)
            strategy = built.learner.strategy
            with activity.slow("loading the best checkpoint"):
                has_its_attributes = built.learner.attributes.are_those_of(saved)
                if weights.unrestorable(task.state_dict(), saved) or not has_its_attributes:
                    # Later steps have added a buffer, say, or trained what was frozen then.
                    if strategy.keeps_weights_whole:
                        task.cpu()  # the GPU may have no room for two
                    with muted():
                        task = build.restored_task(self.config, built.data.info, strategy, saved)
                else:
                    weights.restore(task, saved)
            scores = built.validator.evaluator.score_all(task, splits)

            def export() -> None:
                whole = task
                if not strategy.keeps_weights_whole:  # only the host is sure to have room for it
                    whole = sections.task_for(saved, self.config, built.data.info, sections.CPU)
                    sections.restore(whole, saved)
                _export(whole, folder)

            if has_export(task):
                distributed.on_rank_zero("exporting the model", export)
        assert scores is not None
        built.learner.skipped.add(scores.unreadable)
        records.loggers.log(state.step, scores.media)
        return validated | scores.metrics


def _export(task: Task, folder: RunFolder) -> None:
    """Into a new folder, so that a kill leaves no half of a model under the real name."""
    unfinished = folder.live / "export"
    shutil.rmtree(unfinished, ignore_errors=True)
    unfinished.mkdir()
    with eval_mode(task), distributed.as_one_process():
        task.export_best(unfinished)
    if any(unfinished.iterdir()):
        folder.export.mkdir(exist_ok=True)
        # What an earlier export has left, such as an adapter, would be loaded with the new one.
        for path in [each for each in folder.export.iterdir() if each.is_file()]:
            if not (unfinished / path.name).exists():
                (folder.export / "earlier").mkdir(exist_ok=True)
                path.replace(folder.export / "earlier" / path.name)
        for path in unfinished.iterdir():
            if path.is_file():  # safetensors would let only the owner read it
                path.chmod(unfinished.stat().st_mode & 0o666)
            shutil.rmtree(folder.export / path.name, ignore_errors=True)
            path.replace(folder.export / path.name)
        say(f"The best model is exported to {short(folder.export)}")
