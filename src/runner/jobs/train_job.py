"""A training run on one rank: open the folder, build or restore, train, and test the best."""

import math
import time
from contextlib import closing
from functools import partial

from ...engine import loop, weights
from ...engine.checkpoints import Checkpoints, best, step_file
from ...engine.evaluation import Scores, evaluate
from ...engine.stopping import StopDecision, StopSync
from ...utils import activity, checkpoint_file, distributed, signals
from ...utils.errors import Failure, Interrupted
from ...utils.rules import seconds
from ...utils.run_folder import DONE, LAST
from .. import build
from . import messages, preparation, resuming
from .job import Job
from .preflight import check_monitors
from .preparation import Components
from .profiling import observed
from .records import Records
from .run_lock import check_shared


class TrainJob(Job):
    records: Records | None = None

    def run(self) -> str:
        limit = self.config["trainer"]["max_time"]
        deadline = time.monotonic() + seconds(limit) if limit else math.inf
        records = self.records = Records(self.request, self.describe_ranks())
        existing = records.open()
        if existing.done:
            messages.already_done(records.folder, existing.changes)
        else:
            components, checkpoints = self._set_up(records, existing)
            decision = self._train(records, components, checkpoints, deadline)
            self._finish(records, components, decision)
        return str(records.folder.path)

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        if self.records is not None:
            self.records.abandon(failure, arose_here)

    def _set_up(
        self, records: Records, existing: resuming.ExistingRun
    ) -> tuple[Components, Checkpoints]:
        config, folder = self.config, records.folder
        timeout = seconds(config["trainer"]["timeout"])
        check_shared(folder, timeout)
        activity.current.stacks = folder.live
        found = distributed.on_rank_zero("reading checkpoints", lambda: resuming.survey(folder))
        with activity.slow("building the data and the model"):
            data = preparation.training_data(config)
            saved = checkpoint_file.read(found.newest, verify=False) if found.newest else None
            if saved:
                resuming.check_data(folder, saved["data"], data, existing.changes)
            components = preparation.assemble(config, data, self.device, saved)
        check_monitors(config, components.task, data.splits["val"], components.plan)
        description = {"config": config, "data": resuming.describe(data)}
        checkpoints, state = Checkpoints(folder, description, timeout), components.state

        def take_over() -> list[int]:
            resuming.repair(folder, found, state)
            checkpoints.tidy(state)
            messages.resuming(state, components.timetable.total, found.newest, existing.changes)
            return state.kept

        if existing.resumable:
            records.begin(state.step - state.owes_validation)
            state.kept = distributed.on_rank_zero("tidying the run folder", take_over)
        return components, checkpoints

    def _train(
        self, records: Records, components: Components, checkpoints: Checkpoints, deadline: float
    ) -> StopDecision | None:
        config, state, timetable = self.config, components.state, components.timetable
        messages.opening(config, records.ranks, components)
        records.start_logging(state.step, timetable.total)
        poll = StopSync(state.step, deadline, seconds(config["checkpoint"]["interval"]))
        dtype = build.dtype(config, self.device)

        def validate() -> Scores | None:
            val, wants_stop = components.data.splits["val"], partial(poll.wants_stop, state.step)
            with activity.timed("validation"):
                return evaluate(components.task, val, "val", components.plan, dtype, wants_stop)

        traces = records.folder.path / "profile" if config["trainer"]["profile"] else None
        source = components.data.splits["train"].train_batches(components.plan, state.step)
        batches = observed(source, traces, timetable.total - state.step)
        train_step, logger = components.train_step, records.logger
        accumulating = distributed.accumulating(components.plan.accumulate > 1)
        signals.defer()
        with closing(batches), accumulating, activity.timed("loop"):
            return loop.train(
                train_step, batches, validate, state, timetable, poll, checkpoints, logger
            )

    def _finish(
        self, records: Records, components: Components, decision: StopDecision | None
    ) -> None:
        status = components.state.outcome(components.timetable.total) or "interrupted"
        records.close(
            status=status,
            reason=messages.reason(self.config, status, decision),
            best=best(components.state),
            metrics=self._test(records, components) if status in DONE else {},
            seconds=messages.timings(activity.current.seconds),
        )
        if decision and decision.signal:
            raise Interrupted(decision.signal)

    def _test(self, records: Records, components: Components) -> dict[str, float]:
        """The scores of the best checkpoint, which every rank reads from the disk."""
        state, test = components.state, components.data.splits.get("test")
        step = state.kept[0] if state.kept else state.step
        metrics = state.validations.get(step, {})
        if test is None:
            return metrics
        signals.stop_deferring()  # all is saved, so a signal may end the test at once
        path = records.folder.checkpoints / (step_file(step) if state.kept else LAST)
        with activity.slow("loading the best checkpoint"):
            weights.restore(components.task, checkpoint_file.read(path, verify=False))
        dtype = build.dtype(self.config, self.device)
        scores = evaluate(components.task, test, "test", components.plan, dtype)
        signals.defer()
        assert scores is not None
        records.logger.log(state.step, scores.media)
        return metrics | scores.metrics
