"""A training run on one rank: open the folder, build or restore, train, and test the best."""

import math
import time
from contextlib import closing
from pathlib import Path

from ...engine import loop, weights
from ...engine.checkpoints import Checkpoints, best
from ...engine.data import test_splits
from ...engine.stopping import StopDecision, StopSync
from ...utils import activity, checkpoint_file, distributed, signals
from ...utils.errors import Failure, Interrupted
from ...utils.run_folder import DONE, LAST, RunFolder
from .. import build
from ..build import Components
from ..config import schema
from . import messages, resuming, run_data
from .existing_run import ExistingRun
from .job import Job
from .preflight import tried
from .profiling import observed
from .records import Records
from .run_lock import check_shared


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
            if existing.done:
                messages.already_done(records.folder, existing.changes)
                return str(records.folder.path)
            built, checkpoints = self._set_up(records, existing)
            messages.opening(self.config, records.ranks, built)
            records.start_logging(built.state.step, built.state.total)
        decision = self._train(records, built, checkpoints, deadline)
        self._finish(records, built, decision)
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
        with activity.slow("building the data and the model"):
            saved = None
            if found.newest:
                saved = checkpoint_file.read(found.newest, verify=False)  # `survey` has done that
                data, about_data = run_data.to_resume(config, saved, existing.changes)
            else:
                data, about_data = run_data.to_start(config)
            data = build.for_training(config, data)

        def make() -> Components:
            with activity.slow("building the data and the model"):
                return build.components(config, data, self.device, saved)

        built = tried(config, make)
        description = {"config": config, "data": about_data}
        checkpoints = Checkpoints(schema.checkpoint(config), folder, description, timeout)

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
            return state.kept

        if saved:
            records.begin(logged_until)
            checkpoints.own_steps = {*saved["kept"], *saved.get("own_steps", ())}
            state.kept = distributed.on_rank_zero("tidying the run folder", take_over)
            checkpoints.own_steps = set(state.kept)
        return built, checkpoints

    def _train(
        self, records: Records, built: Components, checkpoints: Checkpoints, deadline: float
    ) -> StopDecision | None:
        state = built.state
        traces = records.folder.path / "profile" if self.trainer.profile else None
        source = built.data.splits["train"].train_batches(built.plan, state.step)
        batches = observed(source, traces, state.total - state.step)
        with closing(batches), activity.timed("loop"):
            return loop.train(
                self.trainer,
                batches,
                built.train_step,
                built.callbacks,
                built.validator,
                state,
                StopSync(state.step, deadline, checkpoints.config.interval),
                checkpoints,
                records.loggers,
            )

    def _finish(self, records: Records, built: Components, decision: StopDecision | None) -> None:
        status = built.state.outcome or "interrupted"
        metrics = self._score_the_best(records, built) if status in DONE else {}
        skipped = built.state.skipped
        records.close(
            status=status,
            reason=messages.reason(self.config, status, decision),
            best=best(built.state),
            metrics=metrics,
            seconds=messages.timings(activity.current.seconds),
            **{"skipped": skipped.listed()} if skipped.steps or skipped.samples else {},
        )
        if decision and decision.signal:
            raise Interrupted(decision.signal)

    def _score_the_best(self, records: Records, built: Components) -> dict[str, float]:
        """The validation and test scores of the best checkpoint, which every rank reads."""
        state, folder, splits = built.state, records.folder, test_splits(built.data)
        entry = best(state)  # None if no validation gave a finite score
        validated = state.validations.get(entry["step"] if entry else state.step, {})
        if not splits:
            return validated
        path = folder.path / entry["path"] if entry else folder.checkpoints / LAST
        with signals.interruptible():  # all is saved, so a signal may end the test at once
            with activity.slow("loading the best checkpoint"):
                task, saved = built.task, checkpoint_file.read(path, verify=False)
                if weights.misfits(task.state_dict(), weights.by_name(saved)):
                    # Later steps have changed its form, as by adding a buffer.
                    task = build.task(self.config, built.data.info, self.device, restoring=True)
                weights.restore(task, saved)
            scores = built.validator.evaluator.score_all(task, splits)
        assert scores is not None
        state.skipped.add([], scores.unreadable)
        records.loggers.log(state.step, scores.media)
        return validated | scores.metrics
