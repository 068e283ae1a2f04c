"""Makes the data ready to train on: the order of its samples, and the length of the run."""

import math
from dataclasses import replace
from functools import partial

from .. import extras
from ..engine.config import TrainerConfig
from ..engine.data import Data, Plan, Split, further_training_splits, validation_splits
from ..loading.overfit import one_batch
from ..loading.sampling import Sampled
from ..loading.together import Together
from ..utils.errors import Refused
from ..utils.rules import Count
from . import sections
from .config import Config, schema, values


def for_training(config: Config, data: Data) -> Data:
    """With the split `train` as the steps will get it. Refuses data that cannot be trained on."""
    trainer, plan = schema.trainer(config), sections.plan(config, sections.CPU)
    for name in ("train", *validation_splits(data)):
        if name not in data.splits or data.splits[name].size == 0:
            raise Refused(f"The data has no {name} samples. Add some, or check data.root.")
    for extra in extras.in_use(config):
        extra.check_data(data)

    train = _with_other_sets(config, data, _in_samplers_order(config, data.splits["train"], plan))
    data = replace(data, splits={**data.splits, "train": train})
    if trainer.overfit:
        data = one_batch(data, plan.batch_size)
    epoch = data.splits["train"].steps_per_epoch(plan)
    total = trainer.max_steps or _steps_for_tokens(trainer, data, plan)
    if not (total or epoch):
        raise Refused("A stream has no epochs, nor has an endless sampler. Set trainer.max_steps.")
    total = total or (trainer.max_epochs or 0) * (epoch or 0)
    return replace(data, info={**data.info, "total_steps": total, "steps_per_epoch": epoch})


def _in_samplers_order(config: Config, train: Split, plan: Plan) -> Split:
    given = {key: each for key in ("sampler", "batch_sampler") if (each := config["data"].get(key))}
    if len(given) > 1:
        raise Refused("data.sampler and data.batch_sampler both choose the samples. Take one out.")
    for key, section in given.items():
        return Sampled(train, partial(sections.sampler, section), key == "batch_sampler", plan)
    _check_size("The training set", train, "data.batch_size", plan.batch_size)
    return train


def _with_other_sets(config: Config, data: Data, train: Split) -> Split:
    others, given = further_training_splits(data), config["data"].get("batch_sizes") or {}
    if unknown := given.keys() - others.keys():
        raise Refused(f"data.batch_sizes has {min(unknown)}, but there is no train_{min(unknown)}.")
    sizes = {name: given.get(name, config["data"]["batch_size"]) for name in others}
    for name, split in others.items():
        values.Rule(Count).check(f"data.batch_sizes.{name}", sizes[name])
        _check_size(f"train_{name}", split, f"data.batch_sizes.{name}", sizes[name])
    return Together(train, others, sizes) if others else train


def _check_size(name: str, split: Split, key: str, batch_size: int) -> None:
    if split.size is not None and split.size < batch_size:
        raise Refused(
            f"{name} has {split.size} samples, fewer than one batch of {batch_size}. "
            f"Set {key}={split.size} or less."
        )


def _steps_for_tokens(trainer: TrainerConfig, data: Data, own_plan: Plan) -> int:
    if trainer.max_tokens is None:
        return 0
    if "tokens_per_sample" not in data.info:
        raise Refused(
            "trainer.max_tokens needs data whose info has tokens_per_sample. "
            "Set trainer.max_steps instead."
        )
    return math.ceil(trainer.max_tokens / (own_plan.batch_size * data.info["tokens_per_sample"]))
