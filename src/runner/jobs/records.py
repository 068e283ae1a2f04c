"""A training run's folder and loggers, from their opening to their end, however the run ends."""

import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...utils import activity, distributed
from ...utils.errors import Failure, Interrupted, Refused, RunFailed
from ...utils.logging.console import console, open_log, say, short, warn
from ...utils.logging.folder import Folder
from ...utils.logging.logger import Loggers
from ...utils.logging.terminal import Terminal
from ...utils.run_folder import DONE, RunFolder
from .. import config as configs
from .. import sections
from ..report import curves
from . import code_archive, messages, provenance
from .existing_run import ExistingRun, inspect
from .request import Request
from .run_lock import RunLock

TRACKER_CLOSE_SECONDS = 3.0  # how long a failed run waits for W&B


class Records:
    """Every rank calls each method, and rank 0 writes."""

    def __init__(self, request: Request, ranks: str) -> None:
        self.request, self.config, self.ranks = request, request.config, ranks
        self.folder = RunFolder(self.config["run_dir"])
        self.loggers = Loggers()
        self.lock: RunLock | None = None  # on rank 0
        self.run_id = ""  # on rank 0
        self.job_ids: list[str] = []  # by which a restart on any of the nodes finds the folder
        self.is_open = False  # the folder is this run's to write in
        self.begun = False  # and this launch has written in it

    def open(self) -> ExistingRun:
        """Locks rank 0's folder, unless the run in it is done. A new run begins at once."""
        jobs = [job for job in distributed.all_gather_object(self.request.job) if job]
        self.job_ids = [job["id"] for job in jobs]
        # Rank 0 may be new to the job, so any rank that knows the folder counts.
        if known := [job["folder"] for job in jobs if job["folder"]]:
            self.folder = RunFolder(Path(known[0]).resolve())

        def lock() -> tuple[str, ExistingRun]:
            # The launcher's look may be hours old. Under torchrun there was none.
            existing = self.request.existing
            if existing is None or existing.stamp != self.folder.stamp():
                existing = inspect(self.folder, self.config)
            if not existing.done:
                self.lock = RunLock(self.folder)
            return str(self.folder.path), existing

        path, existing = distributed.on_rank_zero("opening the run folder", lock)
        self.folder, self.is_open = RunFolder(path), not existing.done
        self.config = self.config | {"run_dir": path}
        if not existing.resumable:
            self.begin(0, logged_until=0)
            if self.request.restarted:
                warn("This job was restarted, but finds no checkpoint: it starts at step 0.")
        return existing

    def begin(self, step: int, logged_until: int) -> None:
        """The first writes. A resumed run gets here only once nothing can refuse it."""
        folder, self.begun = self.folder, True

        def write() -> str | None:
            request = replace(self.request, config=self.config)
            self.run_id = provenance.record_launch(folder, request, step, self.ranks, self.job_ids)
            # Before the config: a finished run with a new config would pass for done.
            size = distributed.world_size()
            folder.update_summary(
                status="running",
                reason=None,
                step=logged_until,
                world_size=size,
                best=None,
                metrics={},
                failed_at=None,
                speed=None,
                weights_hash=None,
            )
            configs.write(folder.config, self.config)
            folder.rewind(logged_until)
            folder.error.unlink(missing_ok=True)
            return code_archive.kept_since(folder, -1)

        code_archive.note_for_restarts(distributed.on_rank_zero("recording the launch", write))
        open_log(folder.log)

    def start_logging(self, step: int, total: int) -> None:
        def start() -> None:
            tracker = sections.tracker(self.config, self.folder.path, self.run_id, step)
            own = [Folder(self.folder), Terminal(step, total, self.config["data"]["batch_size"])]
            self.loggers = Loggers(own, tracker)

        distributed.on_rank_zero("opening the loggers", start)

    def close(self, **summary: Any) -> None:
        def write() -> None:
            self.folder.update_summary(**summary)
            if summary["status"] in DONE:
                curves.draw_run(self.folder)
            self.loggers.close(self.folder.read_summary())
            messages.closing(self.folder)
            if summary["status"] not in DONE:
                messages.how_to_resume(self.folder, self.request.resume_command)

        with activity.timed("closing"):
            distributed.on_rank_zero("closing the run", write)
        if summary["status"] in DONE:
            code_archive.note_for_restarts(None)
        self.is_open = False  # nothing that happens now may change the summary
        self._release()

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        """Holds no collective. Rank 0 may be dead, so the rank that saw `failure` writes too."""
        folder, first = self.folder, distributed.rank() == 0
        if self.is_open and (first or arose_here):
            # A refusal leaves an existing run as it was, and so does a stop before it has begun.
            speaks = first or isinstance(failure, Interrupted)
            if isinstance(failure, RunFailed) or (self.begun and speaks):
                step = activity.current.step if isinstance(failure, RunFailed) else None
                folder.mark(failure, failed_at=step)
            self._close_logger()
            if isinstance(failure, RunFailed):
                say(f"The run failed. The whole error is in {short(folder.error)}")
            elif isinstance(failure, Interrupted) and folder.saved():
                messages.how_to_resume(folder, self.request.resume_command)
            elif isinstance(failure, Refused) and self.lock is not None:
                self.lock.undo_if_new()
        with suppress(OSError):
            self._release()

    def _close_logger(self) -> None:
        summary = {"step": activity.current.step, "status": "failed"} | self.folder.read_summary()
        closer = threading.Thread(target=self.loggers.close, args=(summary,), daemon=True)
        closer.start()
        closer.join(TRACKER_CLOSE_SECONDS)

    def _release(self) -> None:
        console.log = None
        if self.lock is not None:
            self.lock.release()
            self.lock = None
