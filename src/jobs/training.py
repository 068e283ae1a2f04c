"""A training run on one rank: open the folder, build or restore, train, and test the best."""

import threading
import time
from contextlib import closing, suppress
from functools import partial
from typing import Any

from .. import build
from .. import config as configs
from ..engine import loop, weights
from ..engine.checkpoints import LAST, Checkpoints, best, step_file
from ..engine.data import Data
from ..engine.evaluation import Scores, evaluate
from ..engine.stopping import News, Poll
from ..report import curves, sweep_table
from ..utils import activity, checkpoint_file, distributed, provenance, signals
from ..utils.errors import Ending, Interrupted, Refused, RunFailed
from ..utils.logging.console import console, say, short, warn
from ..utils.logging.logger import Logger
from ..utils.project import restarts
from ..utils.rules import seconds
from ..utils.run_folder import DONE, RunFolder
from . import narration, preparation, resuming
from .claim import Claim, check_shared
from .job import Job
from .profiling import observed

TRACKER_FAREWELL = 3.0  # seconds that a failed run waits for W&B


class Training(Job):
    folder: RunFolder | None = None  # set once the folder is this run's to write in
    claim: Claim | None = None
    begun = False
    logger = Logger()

    def run(self) -> str:
        self.started = time.monotonic()
        self.timeout = seconds(self.config["trainer"]["timeout"])
        self.ranks = self.describe_ranks()
        path, earlier = distributed.on_first("opening the run folder", self._open)
        self.config = self.config | {"run_dir": path}
        folder = RunFolder(path)
        if earlier.done:
            narration.already_done(folder, earlier.changes)
        else:
            self.folder, self.begun = folder, not earlier.resumable
            check_shared(folder, self.timeout)
            self._set_up(folder, earlier)
            self._finish(folder, self._train(folder))
        self._release()
        return path

    def _open(self) -> tuple[str, resuming.Earlier]:
        folder = RunFolder(self.config["run_dir"])
        earlier = resuming.inspect(folder, self.config)
        if not earlier.done:
            self.claim = Claim(folder)
            if not earlier.resumable:
                self._begin(folder, 0)
                if restarts():
                    warn("This job was restarted, but finds no checkpoint: it starts at step 0.")
        return str(folder.path), earlier

    def _begin(self, folder: RunFolder, step: int) -> None:
        """Rank 0's first writes. A resumed run gets here only once nothing can refuse it."""
        self.folder, self.begun = folder, True
        self.run_id = provenance.record_launch(folder, self.request.command, step, self.ranks)
        configs.write(folder.config, self.config)
        folder.rewind(step)
        (folder.path / "error.txt").unlink(missing_ok=True)
        world_size = distributed.world_size()
        folder.update_summary(
            status="running", reason=None, step=step, world_size=world_size, best=None, metrics={}
        )
        console.log = folder.log

    def _set_up(self, folder: RunFolder, earlier: resuming.Earlier) -> None:
        config = self.config
        found = distributed.on_first("reading checkpoints", lambda: resuming.survey(folder))
        with activity.slow("building the data and the model"):
            self.data: Data = preparation.training_data(config)
            self.plan = build.plan(config, self.device)
            self.timetable = preparation.timetable(config, self.data)
            saved = found.newest and checkpoint_file.read(found.newest, verify=False)
            if saved:
                resuming.check_data(folder, saved["data"], self.data, earlier.changes)
                self.task = build.task(config, self.data.info, self.device, restoring=True)
            else:
                self.task = preparation.new_task(config, self.data, self.device)
            self.learner = build.learner(config, self.task, self.timetable.total, self.plan)
            self.state = build.state(config, self.learner)
            if saved:
                self.learner.load_state_dict(saved)
                self.state.load_state_dict(saved)
                self.learner.set_rates(self.state.step - 1)  # that step may still have to be logged
        preparation.check_monitors(config, self.task, self.data.splits["val"], self.plan)
        description = {"config": config, "data": resuming.describe(self.data)}
        self.checkpoints = Checkpoints(folder, description, self.timeout)

        def take_over() -> list[int]:
            state = self.state
            self._begin(folder, state.step - state.owes_validation)
            resuming.repair(folder, found, state)
            self.checkpoints.tidy(state)
            narration.resuming(state, self.timetable.total, found.newest, earlier.changes)
            return state.kept

        if earlier.resumable:
            self.state.kept = distributed.on_first("tidying the run folder", take_over)
            self.begun = True

    def _train(self, folder: RunFolder) -> News | None:
        config, state, total = self.config, self.state, self.timetable.total

        def open_logger() -> None:
            narration.opening(config, self.ranks, self.task, self.data, total, self.device)
            self.logger = narration.logger(config, folder, self.run_id, state.step, total)

        distributed.on_first("opening the loggers", open_logger)
        limit = config["trainer"]["max_time"]
        deadline = self.started + seconds(limit) if limit else float("inf")
        poll = Poll(state.step, deadline, seconds(config["checkpoint"]["interval"]))

        def validate() -> Scores | None:
            with activity.timed("validation"):
                return self._evaluate("val", partial(poll.wants_stop, state.step))

        batches = self.data.splits["train"].train_batches(self.plan, state.step)
        traces = folder.path / "profile" if config["trainer"]["profile"] else None
        signals.defer()
        with (
            closing(observed(batches, traces, total - state.step)) as batches,
            activity.timed("loop"),
        ):
            return loop.train(
                self.learner,
                batches,
                validate,
                state,
                self.timetable,
                poll,
                self.checkpoints,
                self.logger,
            )

    def _evaluate(self, name: str, *wants_stop: Any) -> Scores | None:
        dtype = build.DTYPES[build.precision(self.config, self.device)]
        return evaluate(self.task, self.data.splits[name], name, self.plan, dtype, *wants_stop)

    def _test(self, folder: RunFolder) -> dict[str, float]:
        """The scores of the best checkpoint, which every rank reads from the disk."""
        state = self.state
        step = state.kept[0] if state.kept else state.step
        metrics = dict(state.validations.get(step, {}))
        if "test" in self.data.splits:
            signals.stop_deferring()  # all is saved, so a signal may end the test at once
            path = folder.checkpoints / (step_file(step) if state.kept else LAST)
            with activity.slow("loading the best checkpoint"):
                weights.restore(self.task, checkpoint_file.read(path, verify=False))
            scores = self._evaluate("test")
            signals.defer()
            assert scores is not None
            self.logger.log(state.step, scores.media)
            metrics |= scores.metrics
        return metrics

    def _finish(self, folder: RunFolder, news: News | None) -> None:
        state = self.state
        status = state.outcome(self.timetable.total) or "interrupted"
        metrics = self._test(folder) if status in DONE else {}

        def close() -> None:
            reason = narration.reason(self.config, status, news)
            timings = narration.timings(activity.current.seconds)
            folder.update_summary(
                status=status, reason=reason, best=best(state), metrics=metrics, seconds=timings
            )
            if status in DONE:
                curves.draw_run(folder)
            self.logger.close(folder.read_summary())
            narration.closing(folder, self.config["trainer"]["profile"])
            if status not in DONE:
                narration.how_to_resume(folder, self.request.resume_command)

        distributed.on_first("closing the run", close)
        self.folder = None  # nothing that happens now may change the summary
        if news and news.signal:
            raise Interrupted(news.signal)

    def _release(self) -> None:
        console.log = None
        if self.claim is not None:
            self.claim.release()
            sweep_table.refresh(self.claim.folder.path.parent)

    def abandon(self, ending: Ending, arose_here: bool) -> None:
        folder, refused = self.folder, isinstance(ending, Refused)
        if folder is not None and (self.first or arose_here):
            fresh = self.claim is not None and folder.record not in self.claim.found
            # A refusal leaves an earlier run as it was, and so does a stop before it has begun.
            untouched = not self.begun and (refused or isinstance(ending, Interrupted))
            if not untouched and (self.first or not refused):
                folder.mark(ending)
            self._close_logger(folder)
            if self.first and isinstance(ending, Interrupted) and folder.saved():
                narration.how_to_resume(folder, self.request.resume_command)
            if isinstance(ending, RunFailed):
                say(f"The run failed. The whole error is in {short(folder.path / 'error.txt')}")
            if refused and fresh and self.claim is not None and not folder.saved():
                self.claim.undo()
        with suppress(OSError):
            self._release()

    def _close_logger(self, folder: RunFolder) -> None:
        summary = {"step": activity.current.step, "status": "failed"} | folder.read_summary()
        closer = threading.Thread(target=self.logger.close, args=(summary,), daemon=True)
        closer.start()
        closer.join(TRACKER_FAREWELL)
