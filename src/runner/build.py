"""Builds a run. `components` makes what the loop works on, from top to bottom."""

import gc
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from .. import extras
from ..engine import kernels, phases, precision
from ..engine.callback import Callbacks
from ..engine.config import TrainerConfig
from ..engine.data import Data, Plan, test_splits, validation_splits
from ..engine.ddp import DDP
from ..engine.evaluation import Evaluator, Validator
from ..engine.learner import Learner
from ..engine.state import State
from ..engine.step import TrainStep
from ..engine.stopping import Goal, Patience
from ..engine.task import Task
from ..utils import activity
from ..utils.errors import Refused, RunFailed
from ..utils.logging.console import muted, warn
from . import sections
from .config import Config, schema
from .preflight import Trial
from .training_data import for_training

STREAM_VAL_EVERY = 1000  # a stream has no epochs
LENGTHS = ("total_steps", "steps_per_epoch")  # `for_training` adds these to the data's info
Saved = Mapping[str, Any]  # a checkpoint


@dataclass(frozen=True)
class Components:
    """What the loop works on."""

    trainer: TrainerConfig
    data: Data
    plan: Plan
    task: Task
    learner: Learner
    train_step: TrainStep
    callbacks: Callbacks
    validator: Validator
    state: State


@activity.slow(sections.BUILDING)
def components(config: Config, data: Data, device: torch.device, saved: Saved | None) -> Components:
    """The components of a new run, or of the one in `saved`. `data` is from `for_training`."""
    # How the ranks share the work, and how long it takes.
    trainer, plan = schema.trainer(config), sections.plan(config, device)
    if saved and "order" not in saved.get("data", ()):
        plan = replace(plan, shuffles_large_sets=True)
    strategy, step_class = strategy_for(config, plan), _step_class(config)
    plan, lengths = strategy.plan, {name: data.info[name] for name in LENGTHS}
    total, epoch = lengths["total_steps"], lengths["steps_per_epoch"] or STREAM_VAL_EVERY

    # The user's code.
    optimizer, schedule = sections.optimizer(config, lengths), sections.schedule(config, lengths)
    callbacks = sections.callbacks(config, data.info)
    task = _task(config, data, strategy, saved)
    step_class.prepare(task)
    kernels.settle_fp32(device)

    # What trains it, what scores it, and what decides when it is done.
    learner = Learner(
        task,
        phases.by_prefix(task, optimizer, schedule),
        trainer,
        strategy,
        steps_done=saved["step"] if saved else 0,
        total=total,
        callbacks={name: callback for name, (callback, _) in callbacks.configured.items()},
    )
    train_step = step_class(learner)
    evaluator = Evaluator(plan, precision.dtype(trainer, device), strategy)
    splits, every = validation_splits(data), trainer.val_every or epoch
    validator = Validator(splits, every, total, evaluator, learner.attributes)
    state = _state(config, learner, validates=bool(splits))

    # A resume.
    if saved:
        learner.load_state_dict(saved)
        state.load_state_dict(saved)
        learner.set_rates(state.step - 1)  # that step may still have to be logged
    return Components(trainer, data, plan, task, learner, train_step, callbacks, validator, state)


def strategy_for(config: Config, plan: Plan) -> DDP:
    trainer = schema.trainer(config)
    offered = (extra.strategy(trainer, plan) for extra in extras.in_use(config))
    return next(filter(None, offered), None) or DDP(trainer, plan)


def _step_class(config: Config) -> type[TrainStep]:
    """`TrainStep` itself, or a class that inherits from each extra's own subclass of it."""
    own = [step for extra in extras.in_use(config) if (step := extra.step())]
    return type("StepWithExtras", tuple(own), {"config": config}) if own else TrainStep


def _task(config: Config, data: Data, strategy: DDP, saved: Saved | None) -> Task:
    def make(device: torch.device, *, blank: bool = False) -> Task:
        if blank:
            return sections.task(config, data.info, device, restoring=True)
        if saved:
            return sections.task_for(saved, config, data.info, device)
        return sections.new_task(config, data, replace(strategy.plan, device=device))

    return strategy.build_task(make, saved)


@activity.slow(sections.BUILDING)
def restored_task(config: Config, info: Mapping[str, Any], strategy: DDP, saved: Saved) -> Task:
    """A task to evaluate, with the weights of `saved`. Every rank calls this."""
    return sections.restore(_task(config, Data({}, info), strategy, saved), saved)


def _state(config: Config, learner: Learner, validates: bool) -> State:
    checkpoint, stop = schema.checkpoint(config), schema.early_stop(config)
    assert checkpoint.monitor and checkpoint.mode  # the checks have filled them in
    state = State(learner.total, goal=None, keep=checkpoint.keep)
    state.rates = [phase.rate for phase in learner.phases]
    if validates:
        state.goal = Goal(checkpoint.monitor, checkpoint.mode)
    if stop is not None:
        state.early_stop = Patience(Goal(stop.monitor, stop.mode), stop.patience, stop.min_delta)
    return state


# ---- Refusing early what would otherwise fail an epoch or a queue later


def tried(config: Config, data: Data, device: torch.device, saved: Saved | None) -> Components:
    """The components, once a validation batch has gone through them."""
    built = components(config, data, device, saved)
    with built.learner.strategy.whole_weights(built.task):
        trial = Trial(config, built.task, built.validator.evaluator)
        splits = built.validator.splits or test_splits(data)
        trial.look_for_state(splits)
        trial.check_monitors(built.state, built.validator.splits)
        if not trial.left_a_trace():
            return built
        caches = trial.find_caches(splits) if splits else set()

    # `evaluate` has changed the task. Training must start as if there had been no trial.
    on_rank_zero, has_warned = trial.evaluator.on_rank_zero, trial.evaluator.has_warned
    del built, trial
    gc.collect()  # two models may not fit
    with muted():
        built = components(config, data, device, saved)
    built.validator.evaluator.on_rank_zero = on_rank_zero
    built.validator.evaluator.has_warned = has_warned
    built.learner.attributes.caches = caches
    return built


def rehearse(config: Config) -> Data | None:
    """Tries the set-up here on the CPU, before a queue spends hours on it. Returns the data."""
    try:
        data = for_training(config, sections.data(config))
        sections.tracker(config, Path(config["run_dir"]), run_id="", step=0)  # it is not opened
        if any(extra.rehearse(data) for extra in extras.in_use(config)):
            return data
        on_cpu = config | {"trainer": config["trainer"] | {"compile": False}}
        with muted():
            built = components(on_cpu, data, sections.CPU, saved=None)
        trial = Trial(config, built.task, built.validator.evaluator)
        trial.evaluator.plan = replace(trial.plan, eval_samples=trial.plan.eval_batch_size)
        with suppress(RunFailed):  # `score` may need more than one batch
            trial.check_monitors(built.state, built.validator.splits)
    except Refused:
        raise
    except Exception as error:  # it may work where the job runs
        warn(f"The set-up could not be tried here ({type(error).__name__}: {error}).")
        return None
    return data
