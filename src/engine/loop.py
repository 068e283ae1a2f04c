"""The training loop. Every rank runs it, and every `if` below goes the same way on all of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..utils import activity
from ..utils.logging.logger import Logger
from .checkpoints import Checkpoints
from .data import Batch
from .evaluation import Scores
from .state import State
from .step import TrainStep
from .stopping import StopDecision, StopSync


@dataclass(frozen=True)
class Timetable:
    """What is due at which step."""

    total: int
    log_every: int
    val_every: int
    save_every: int | None

    def logs(self, step: int) -> bool:
        return step % self.log_every == 0

    def validates(self, step: int) -> bool:
        return step % self.val_every == 0 or step == self.total

    def saves(self, step: int) -> bool:
        return self.save_every is not None and step % self.save_every == 0


def train(
    train_step: TrainStep,
    batches: Iterator[list[Batch]],
    validate: Callable[[], Scores | None],
    state: State,
    timetable: Timetable,
    poll: StopSync,
    checkpoints: Checkpoints,
    logger: Logger,
) -> StopDecision | None:
    """Trains until `state` has an outcome. If a signal or the clock comes first, says which."""
    while not state.outcome(timetable.total):
        # Step, without waiting for the GPU. A resumed run may owe a validation first.
        if not state.owes_validation:
            activity.current.step = state.step + 1
            for means in train_step.step(next(batches), state.step):
                state.window.add(state.step + 1, means)
            state.step += 1
            state.owes_validation = timetable.validates(state.step)

        # Most steps end here.
        logs = timetable.logs(state.step) or state.owes_validation
        saves = timetable.saves(state.step)
        if not (logs or saves or state.step >= poll.next_step):
            continue

        logger.progress(state.step)  # while the GPU is still busy

        # Agree on signals and clocks. A loss that is not finite fails every rank here.
        first_bad_step = state.window.drain()
        decision = poll.agree(state.step, first_bad_step)

        # Validate. A stop may cut this short; the resumed run then begins with it.
        scored = {}
        if state.owes_validation and not decision.stop:
            train_step.synchronize(state.step)
            scores = validate()  # the same numbers on every rank
            if scores is not None:
                state.record(scores.metrics)
                scored = scores.metrics | scores.media
            decision = poll.agree(state.step)

        # Log. All ranks reduce, and rank 0 writes.
        if logs and not state.owes_validation:
            logger.log(state.step, state.window.reduce() | train_step.rates() | scored)

        # Save. This returns once every rank can open the file.
        outcome = state.outcome(timetable.total)
        if saves or outcome or decision.stop or decision.save_by_clock or state.among_best:
            train_step.synchronize(state.step)
            logger.flush()
            checkpoints.save(state, train_step)
            poll.saved()

        if decision.stop and not outcome:
            return decision
    return None
