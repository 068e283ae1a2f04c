"""A trial on its ranks. It updates the sweep's table itself, since a job array has no parent."""

from contextlib import suppress
from pathlib import Path

from ...runner.jobs.train_job import TrainJob
from ...utils import distributed
from ...utils.errors import Failure
from . import sweep_table


class TrialJob(TrainJob):
    def run(self) -> str:
        folder = super().run()
        self._update_table()
        return folder

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        super().abandon(failure, arose_here)
        with suppress(OSError):
            self._update_table()

    def _update_table(self) -> None:
        if distributed.rank() == 0:
            sweep_table.refresh(Path(self.config["run_dir"]).parent)
