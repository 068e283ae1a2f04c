"""The training loop. Every rank runs it, and every `if` below goes the same way on all of them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ..utils import activity
from ..utils.logging.logger import Logger
from .checkpoints import Checkpoints
from .data import Batch
from .evaluation import Scores
from .state import State
from .step import Learner
from .stopping import News, Poll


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
    learner: Learner,
    batches: Iterator[list[Batch]],
    validate: Callable[[], Scores | None],
    state: State,
    timetable: Timetable,
    poll: Poll,
    checkpoints: Checkpoints,
    logger: Logger,
) -> News | None:
    """Trains until `state` has an outcome. If a signal or the clock comes first, says which."""
    while not state.outcome(timetable.total):
        # Step, without waiting for the GPU. A resumed run may owe a validation first.
        if not state.owes_validation:
            activity.current.step = state.step + 1
            for means in learner.step(next(batches), state.step):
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
        news = poll.agree(state.step, first_bad_step)

        # Validate. A stop may cut this short; the resumed run then begins with it.
        scored = {}
        if state.owes_validation and not news.stop:
            learner.synchronize(state.step)
            scores = validate()  # the same numbers on every rank
            if scores is not None:
                state.record(scores.metrics)
                scored = scores.metrics | scores.media
            news = poll.agree(state.step)

        # Log. All ranks reduce, and rank 0 writes.
        if logs and not state.owes_validation:
            logger.log(state.step, state.window.reduce() | learner.rates() | scored)

        # Save. This returns once every rank can open the file.
        outcome = state.outcome(timetable.total)
        if saves or outcome or news.stop or news.save_by_clock or state.among_best:
            learner.synchronize(state.step)
            logger.flush()
            checkpoints.save(state, learner)
            poll.saved()

        if news.stop and not outcome:
            return news
    return None
