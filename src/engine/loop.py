"""The training loop. step.py has the step itself: forward, backward and the optimizer.

Every rank runs this loop, and every `if` in it goes the same way on all of them. If one rank took
another branch, the others would wait for it for ever. So if you add a condition, let it depend
only on the step, the config, or values that the ranks have just agreed on.
"""

from collections.abc import Iterator

from ..utils import activity
from ..utils.logging.logger import Loggers
from .callback import Callbacks
from .checkpoints import Checkpoints
from .config import TrainerConfig
from .data import Batch
from .evaluation import Validator
from .state import State
from .step import TrainStep
from .stopping import StopDecision, StopSync


def train(
    trainer: TrainerConfig,
    batches: Iterator[list[Batch]],
    train_step: TrainStep,
    callbacks: Callbacks,
    validator: Validator,
    state: State,
    stop_sync: StopSync,
    checkpoints: Checkpoints,
    loggers: Loggers,
) -> StopDecision | None:
    """Trains until `state` has an outcome. If a signal or the clock comes first, says which."""
    learner = train_step.learner  # the task, with its optimizers
    while not state.outcome:
        # Step. If the run was stopped during a validation, it first finishes that instead.
        takes_step = not state.owes_validation
        if takes_step:
            activity.current.step = state.step + 1
            train_step(next(batches), state.step)
            state.step += 1
            state.owes_validation = validator.is_due(state.step)

        # Most steps end here, without waiting for the GPU or for the other ranks.
        step = state.step
        logs = step % trainer.log_every == 0 or step == state.total or state.owes_validation
        calls_back = takes_step and callbacks.is_due(step)
        saves = checkpoints.is_due(step)
        if not (logs or calls_back or saves or stop_sync.is_due(step)):
            continue

        loggers.progress(step)  # while the GPU is still busy

        # Agree on signals and clocks. A loss that is not finite fails every rank here.
        first_bad_step = learner.metrics.fetch()
        decision = stop_sync.agree(step, first_bad_step)
        learner.skipped.agree()
        checkpoints.finish(only_if_written=not calls_back)  # a callback may read the files
        if logs:
            learner.check_ranks_agree(step)

        # Callbacks come before the validation, so the weights that are scored are those saved.
        if calls_back:
            learner.synchronize(step)
            state.callback_metrics, media = callbacks.run(learner, step)
            loggers.log(step, media)

        # Validate. Every rank gets the same scores, unless a stop cuts the validation short.
        scored = {}
        if state.owes_validation and not decision.stop:
            with learner.ready_to_evaluate(step) as task:
                scores = validator.run(task, lambda: stop_sync.wants_stop(state.step))
            if scores is not None:
                learner.skipped.add(scores.unreadable)
                state.record(scores.metrics)  # decides on early stopping and the best checkpoint
                scored = scores.metrics
                loggers.log(step, scores.media)
            decision = stop_sync.agree(step)

        # Log, once all of the step's values are there. All ranks reduce, and rank 0 writes.
        if not state.owes_validation:
            trained = {}
            if logs:
                trained = learner.metrics.all_reduce() | learner.rates()
            loggers.log(step, trained | scored | state.callback_metrics)
            state.callback_metrics = {}

        # Save. If the run ends here, this returns only once every rank can open the file.
        if saves or state.outcome or state.among_best or decision.stop or decision.save_by_clock:
            learner.synchronize(step)
            loggers.flush()
            checkpoints.save(state, learner, may_go_on=not (state.outcome or decision.stop))
            stop_sync.saved()

        if decision.stop and not state.outcome:
            return decision
    return None
