"""Builds what the loop works on, new or from a checkpoint."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ...data.loaders.overfit import one_batch
from ...engine import weights
from ...engine.data import Data, Plan
from ...engine.loop import Timetable
from ...engine.state import State
from ...engine.step import TrainStep
from ...engine.task import Task
from ...utils import checkpoint_file
from ...utils.errors import Refused, first_few
from ...utils.logging.console import say, warn
from ...utils.run_folder import find_checkpoint
from .. import build
from ..config import Config

STREAM_VAL_EVERY = 1000  # a stream has no epochs


@dataclass(frozen=True)
class Components:
    """What the loop works on."""

    data: Data
    plan: Plan
    timetable: Timetable
    train_step: TrainStep
    state: State

    @property
    def task(self) -> Task:
        return self.train_step.task


def assemble(
    config: Config, data: Data, device: torch.device, saved: Mapping[str, Any] | None
) -> Components:
    """The parts of a new run, or of the one in the checkpoint `saved`."""
    plan, timetable = build.plan(config, device), _timetable(config, data)
    if saved:
        task = build.task(config, data.info, device, restoring=True)
    else:
        task = new_task(config, data, device)
    train_step = build.train_step(config, task, timetable.total, plan)
    state = build.state(config, train_step)
    if saved:
        train_step.load_state_dict(saved)
        state.load_state_dict(saved)
        train_step.set_rates(state.step - 1)  # that step may still have to be logged
    return Components(data, plan, timetable, train_step, state)


def training_data(config: Config) -> Data:
    data = build.data(config)
    for name in ("train", "val"):
        if name not in data.splits or data.splits[name].size == 0:
            raise Refused(f"The data has no {name} samples. Add some, or check data.root.")
    size, batch_size = data.splits["train"].size, config["data"]["batch_size"]
    if size is not None and size < batch_size:
        raise Refused(
            f"The training set has {size} samples, fewer than one batch of {batch_size}. "
            f"Set data.batch_size={size} or less."
        )
    if size is None and config["trainer"]["max_steps"] is None:
        raise Refused("A stream has no epochs. Set trainer.max_steps.")
    if config["trainer"]["overfit"]:
        return one_batch(data, batch_size)
    return data


def _timetable(config: Config, data: Data) -> Timetable:
    trainer, size = config["trainer"], data.splits["train"].size
    epoch = STREAM_VAL_EVERY if size is None else size // config["data"]["batch_size"]
    return Timetable(
        total=trainer["max_steps"] or trainer["max_epochs"] * epoch,
        log_every=trainer["log_every"],
        val_every=trainer["val_every"] or epoch,
        save_every=config["checkpoint"]["every"],
    )


def new_task(config: Config, data: Data, device: torch.device) -> Task:
    def initialise(model: nn.Module) -> None:
        if config["init_from"]:
            _load_what_fits(model, config["init_from"])

    return build.task(config, data.info, device, initialise=initialise)


def _load_what_fits(model: nn.Module, source: str) -> None:
    path = find_checkpoint(source)
    saved = checkpoint_file.read(path)["model"]
    problems = weights.misfits(model.state_dict(), saved)
    fitting = {name: value for name, value in saved.items() if name not in problems}
    listed = first_few(list(problems.values()))
    if not any(name in fitting for name, _ in model.named_parameters()):
        raise Refused(f"init_from: no weight in {path} fits this model:{listed}")
    model.load_state_dict(fitting, strict=False)
    say(f"Starting from {len(fitting)} tensors of {path}.")
    if problems:
        warn(f"These do not fit, and start fresh:{listed}")
