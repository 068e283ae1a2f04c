"""A trial on its ranks. It can pause at a step, which changes nothing in what follows."""

import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...engine.checkpoints import Checkpoints, best
from ...engine.state import State
from ...engine.stopping import StopDecision, StopSync
from ...runner.build import Components
from ...runner.jobs.records import Records
from ...runner.jobs.train_job import TrainJob
from ...utils import distributed, signals
from ...utils.errors import Failure, Interrupted, Refused
from . import sweep_table
from .status import PAUSE_SCORES


class Pausing(StopSync):
    """Also stops at one step, once any validation that is due there is done."""

    def __init__(self, state: State, pause: float, deadline: float, save_interval: float) -> None:
        super().__init__(state.step, deadline, save_interval)
        self.state, self.pause = state, pause

    def is_due(self, step: int) -> bool:
        return step >= self.pause or super().is_due(step)

    def agree(self, step: int, first_bad_step: float = math.inf) -> StopDecision:
        decision = super().agree(step, first_bad_step)
        return replace(decision, out_of_time=True) if _is_at(self.state, self.pause) else decision


def _is_at(state: State, pause: float) -> bool:
    return state.step >= pause and not state.owes_validation and not state.outcome


class TrialJob(TrainJob):
    pause = math.inf

    def run(self) -> str:
        folder = super().run()
        self._update_table()
        return folder

    def abandon(self, failure: Failure, arose_here: bool) -> None:
        super().abandon(failure, arose_here)
        with suppress(OSError):
            self._update_table()

    def _update_table(self) -> None:
        """A job array has no command that waits for it, and would do this."""
        if distributed.rank() == 0 and self.config["launcher"]["kind"] == "slurm":
            sweep_table.refresh(Path(self.config["run_dir"]).parent)

    def _train(
        self, records: Records, built: Components, checkpoints: Checkpoints, deadline: float
    ) -> tuple[StopDecision | None, dict[str, Any]]:
        folder, state = records.folder, built.state

        def ask_the_sweep() -> float:
            folder.update_summary(total_steps=state.total)
            return sweep_table.pause_of(folder) or math.inf

        self.pause = distributed.on_rank_zero("reading the sweep's record", ask_the_sweep)
        if self.pause < math.inf and state.goal is None:
            raise Refused("This sweep compares its trials, so it needs a validation set.")
        if _is_at(state, self.pause):  # it was killed after its save, and before its score
            return None, {}
        return super()._train(records, built, checkpoints, deadline)

    def _stop_sync(self, state: State, deadline: float, save_interval: float) -> StopSync:
        return Pausing(state, self.pause, deadline, save_interval)

    def _finish(
        self,
        records: Records,
        built: Components,
        decision: StopDecision | None,
        timings: dict[str, Any],
    ) -> None:
        state = built.state
        if not _is_at(state, self.pause) or (decision and decision.signal):
            return super()._finish(records, built, decision, timings)
        scores = records.folder.read_summary().get(PAUSE_SCORES, {})
        scores[str(state.step)] = _scores(built)
        records.close(
            status="interrupted",
            reason="Paused, to be compared with the other trials.",
            best=best(state),
            **{PAUSE_SCORES: scores},
            **timings,
        )


def _scores(built: Components) -> dict[str, float]:
    """The state is saved, so a further validation cannot sway a plateau or an early stop."""
    step = built.state.step
    if step in built.state.validations:
        return built.state.validations[step]
    with signals.interruptible(), built.learner.ready_to_evaluate(step) as task:
        scores = built.validator.run(task, wants_stop=lambda: False)
    if scores is None:
        raise Interrupted(signals.stop.number)
    return scores.metrics
