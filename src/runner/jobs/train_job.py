"""A training run on one rank: open the folder, build or restore, train, and test the best."""

import math
import time
from contextlib import closing
from functools import partial

from ...engine import loop, weights
from ...engine.checkpoints import Checkpoints, best, step_file
from ...engine.evaluation import Scores, evaluate
from ...engine.stopping import News, Poll
from ...utils import activity, checkpoint_file, distributed, signals
from ...utils.errors import Ending, Interrupted
from ...utils.rules import seconds
from ...utils.run_folder import DONE, LAST
from .. import build
from . import messages, preparation, resuming
from .job import Job
from .preflight import check_monitors
from .preparation import Parts
from .profiling import observed
from .records import Records
from .run_lock import check_shared


class Training(Job):
    records: Records | None = None

    def run(self) -> str:
        limit = self.config["trainer"]["max_time"]
        deadline = time.monotonic() + seconds(limit) if limit else math.inf
        records = self.records = Records(self.request, self.describe_ranks())
        earlier = records.open()
        if earlier.done:
            messages.already_done(records.folder, earlier.changes)
        else:
            parts, checkpoints = self._set_up(records, earlier)
            news = self._train(records, parts, checkpoints, deadline)
            self._finish(records, parts, news)
        return str(records.folder.path)

    def abandon(self, ending: Ending, arose_here: bool) -> None:
        if self.records is not None:
            self.records.abandon(ending, arose_here)

    def _set_up(self, records: Records, earlier: resuming.Earlier) -> tuple[Parts, Checkpoints]:
        config, folder = self.config, records.folder
        timeout = seconds(config["trainer"]["timeout"])
        check_shared(folder, timeout)
        activity.current.stacks = folder.live
        found = distributed.on_first("reading checkpoints", lambda: resuming.survey(folder))
        with activity.slow("building the data and the model"):
            data = preparation.training_data(config)
            saved = checkpoint_file.read(found.newest, verify=False) if found.newest else None
            if saved:
                resuming.check_data(folder, saved["data"], data, earlier.changes)
            parts = preparation.assemble(config, data, self.device, saved)
        check_monitors(config, parts.task, data.splits["val"], parts.plan)
        description = {"config": config, "data": resuming.describe(data)}
        checkpoints, state = Checkpoints(folder, description, timeout), parts.state

        def take_over() -> list[int]:
            resuming.repair(folder, found, state)
            checkpoints.tidy(state)
            messages.resuming(state, parts.timetable.total, found.newest, earlier.changes)
            return state.kept

        if earlier.resumable:
            records.begin(state.step - state.owes_validation)
            state.kept = distributed.on_first("tidying the run folder", take_over)
        return parts, checkpoints

    def _train(
        self, records: Records, parts: Parts, checkpoints: Checkpoints, deadline: float
    ) -> News | None:
        config, state, timetable = self.config, parts.state, parts.timetable
        messages.opening(config, records.ranks, parts)
        records.start_logging(state.step, timetable.total)
        poll = Poll(state.step, deadline, seconds(config["checkpoint"]["interval"]))
        dtype = build.dtype(config, self.device)

        def validate() -> Scores | None:
            val, wants_stop = parts.data.splits["val"], partial(poll.wants_stop, state.step)
            with activity.timed("validation"):
                return evaluate(parts.task, val, "val", parts.plan, dtype, wants_stop)

        traces = records.folder.path / "profile" if config["trainer"]["profile"] else None
        source = parts.data.splits["train"].train_batches(parts.plan, state.step)
        batches = observed(source, traces, timetable.total - state.step)
        learner, logger = parts.learner, records.logger
        accumulating = distributed.accumulating(parts.plan.accumulate > 1)
        signals.defer()
        with closing(batches), accumulating, activity.timed("loop"):
            return loop.train(
                learner, batches, validate, state, timetable, poll, checkpoints, logger
            )

    def _finish(self, records: Records, parts: Parts, news: News | None) -> None:
        status = parts.state.outcome(parts.timetable.total) or "interrupted"
        records.close(
            status=status,
            reason=messages.reason(self.config, status, news),
            best=best(parts.state),
            metrics=self._test(records, parts) if status in DONE else {},
            seconds=messages.timings(activity.current.seconds),
        )
        if news and news.signal:
            raise Interrupted(news.signal)

    def _test(self, records: Records, parts: Parts) -> dict[str, float]:
        """The scores of the best checkpoint, which every rank reads from the disk."""
        state, test = parts.state, parts.data.splits.get("test")
        step = state.kept[0] if state.kept else state.step
        metrics = state.validations.get(step, {})
        if test is None:
            return metrics
        signals.stop_deferring()  # all is saved, so a signal may end the test at once
        path = records.folder.checkpoints / (step_file(step) if state.kept else LAST)
        with activity.slow("loading the best checkpoint"):
            weights.restore(parts.task, checkpoint_file.read(path, verify=False))
        dtype = build.dtype(self.config, self.device)
        scores = evaluate(parts.task, test, "test", parts.plan, dtype)
        signals.defer()
        assert scores is not None
        records.logger.log(state.step, scores.media)
        return metrics | scores.metrics
