"""Makes one section of the config into its object: the data, the task, the schedule and so on.

This is the only place that calls Hydra's `instantiate`. build.py puts the objects together.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import Dataset

from ..data.datasets import from_datasets
from ..engine import attributes, lazy, weights
from ..engine.callback import Callback, Callbacks
from ..engine.data import Data, Plan
from ..engine.schedules import Schedule, TorchSchedule
from ..engine.task import OptimizerFactory, Task
from ..loading import context
from ..utils import checkpoint_file, distributed, seeding
from ..utils.errors import Refused, first_few
from ..utils.logging import wandb_calls
from ..utils.logging.console import muted, say, warn
from ..utils.logging.logger import Logger
from ..utils.logging.wandb import Wandb
from ..utils.run_folder import find_checkpoint
from .config import (
    ORDER_KEYS,
    PLAN_KEYS,
    SCHEDULER_KEYS,
    Config,
    as_node,
    find_targets,
    hydra_private,
    masks,
    resolve,
    schema,
    trust,
    with_run_dir,
)
from .config.hydra_private import ANY_TARGET
from .config.upgrading import upgraded

CPU = torch.device("cpu")
BUILDING = "building the data and the model"  # for the watchdog
EVAL_BATCH_LIMIT = 128  # by default; a global batch may not fit on one GPU
RUN_LENGTH_ARGUMENTS = ("total_steps", "T_max", "num_training_steps")  # of schedulers


# ---- Data


def data(config: Config, stored: Mapping[str, Any] | None = None, evaluating: bool = False) -> Data:
    """`stored` is what a checkpoint knows of its data."""
    seeding.seed_all("data")  # not the run's seed: all runs must get the same splits
    ours = (*PLAN_KEYS, *ORDER_KEYS)
    section = {key: value for key, value in _filled(config)["data"].items() if key not in ours}
    trained_on = stored["info"] if stored and evaluating else None
    with context.entered(context.Context(plan(config, CPU), stored)):
        made = _bound("data", section, {"trained_on": trained_on})()
        if isinstance(made, Dataset):
            made = from_datasets(made, trained_on=trained_on)
    return _expect("data", made, Data, "a Data or a Dataset")


def sampler(section: Mapping[str, Any], dataset: Dataset) -> Any:
    """It gets the dataset as its first argument, unless the config gives that, as for `weights`."""
    if not (isinstance(section, Mapping) and "_target_" in section):
        raise Refused(
            "A sampler is a section with a _target_, such as torch.utils.data.RandomSampler."
        )
    inner = section.get("sampler")  # of torch's BatchSampler
    given = {"sampler": sampler(inner, dataset)} if isinstance(inner, Mapping) else {}
    target = _partial({key: value for key, value in section.items() if key not in given})
    first = next(iter(inspect.signature(target.func).parameters), None)
    return target(**given) if first in section or target.args else target(dataset, **given)


def plan(config: Config, device: torch.device) -> Plan:
    batch_size, eval_batch_size, num_workers, skips = map(config["data"].get, PLAN_KEYS)
    return Plan(
        seed=config["seed"],
        batch_size=batch_size,
        eval_batch_size=eval_batch_size or min(batch_size, EVAL_BATCH_LIMIT),
        accumulate=schema.accumulate(config),
        num_workers=num_workers,
        eval_samples=config["trainer"]["eval_samples"],
        rank=distributed.rank(),
        world_size=distributed.world_size(),
        device=device,
        skip_unreadable=skips or 0,
    )


def single_process_plan(config: Config, device: torch.device) -> Plan:
    """For a look at the data by this rank alone. `peek` says why it may have a worker."""
    whole = plan(config, device)
    return replace(whole, rank=0, world_size=1, num_workers=min(whole.num_workers, 1))


# ---- The model and the task


def task(
    config: Config,
    info: Mapping[str, Any],
    device: torch.device,
    *,
    restoring: bool = False,
    init_from: str | None = None,
    lazy_weights: Mapping[str, Any] | None = None,
) -> Task:
    """`restoring` tells a model that a checkpoint follows, so it need not fetch any weights."""
    seeding.seed_all("model", config["seed"], device=device)
    config, facts = _filled(config), {**info, "restoring": restoring}
    with wandb_calls.holding():
        model = _bound("model", config["model"], facts)()
        if lazy_weights:  # before the task, which may copy the model
            model.load_state_dict(lazy_weights["model"], strict=False)
        if init_from:
            _load_what_fits(model, init_from, config)
        made = _expect("task", _bound("task", config["task"], facts, model=model)(), Task, "a Task")
    if lazy_weights:
        still_lazy = {k: v for k, v in lazy_weights["task"].items() if k in weights.lazy(made)}
        made.load_state_dict(still_lazy, strict=False)
    has_only_shapes = any(weight.is_meta for weight in made.parameters())
    return made if has_only_shapes else made.to(device)


def task_for(
    saved: Mapping[str, Any], config: Config, info: Mapping[str, Any], device: torch.device
) -> Task:
    """A task to restore `saved` into. If that has left weights out, the model must fetch them."""
    return task(config, info, device, restoring=not saved.get("left_out"))


def restore(new: Task, saved: Mapping[str, Any]) -> Task:
    """Gives a newly built task the weights of `saved`, and the attributes of its rank 0."""
    weights.restore(new, saved)
    attributes.restore(new, saved)
    return new


def new_task(config: Config, data: Data, own_plan: Plan) -> Task:
    device = own_plan.device
    made = task(config, data.info, device, init_from=config["init_from"])
    if not weights.lazy(made):
        return made
    # Only the lazy weights are kept of the task that has seen a batch, so that leaves no trace.
    pieces = own_plan.pieces or own_plan.accumulate * own_plan.world_size
    alone = replace(single_process_plan(config, device), pieces=pieces)
    shaped = lazy.initialise(made, data.splits["train"], alone)
    with muted():
        made = task(config, data.info, device, init_from=config["init_from"], lazy_weights=shaped)
    if left := weights.lazy(made):
        raise Refused(
            f"The first batch does not reach these lazy weights. Give them a size:{first_few(left)}"
        )
    return made


def _load_what_fits(model: nn.Module, source: str, config: Config) -> None:
    path = find_checkpoint(source)
    part = config["init_part"] or "model"
    saved, others = _part_of(path, part, model, config)
    problems = weights.misfits(model.state_dict(), saved)
    fitting = {name: value for name, value in saved.items() if name not in problems}
    listed = first_few(list(problems.values()))
    if not any(name in fitting for name, _ in model.named_parameters()):
        raise Refused(f"init_from: no weight in {path} fits this model:{listed}")
    model.load_state_dict(fitting, strict=False)
    say(f"Starting from {len(fitting)} tensors of {path}, from its task's `{part}`.")
    if others and not config["init_part"]:
        warn(f"That task also has {' and '.join(others)}. To start from it: init_part={others[0]}")
    if problems:
        warn(f"These do not fit, so they keep their initial values:{listed}")


def _part_of(
    path: Path, part: str, model: nn.Module, config: Config
) -> tuple[dict[str, Any], list[str]]:
    """The tensors of one attribute of the stored task, and the other attributes that would fit."""
    saved, own = checkpoint_file.read(path), model.state_dict()
    names = [*weights.by_name(saved), *saved.get("left_out", ())]
    first = next(iter(dict(model.named_parameters())), "")
    fitting = [name.removesuffix(f".{first}") for name in names if name.endswith(f".{first}")]
    fitting = [each for each in fitting if not each.startswith("model.")]
    # torch's AveragedModel keeps the model as `module`.
    prefix = f"{part}.module." if f"{part}.module" in fitting else f"{part}."
    if not any(name.startswith(prefix) for name in names):
        known = ", ".join(sorted({name.partition(".")[0] for name in names}))
        raise Refused(f"init_part={part}, but the task in {path} has only: {known}.")

    def inside(tensors: Mapping[str, Any]) -> dict[str, Any]:
        return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}

    others = [name for each in fitting if (name := each.removesuffix(".module")) != part]
    wanted = inside(saved.get("left_out", {}))  # frozen weights
    if weights.hashes({name: own[name] for name in wanted if name in own}) != wanted:
        with seeding.preserved():  # this model has others, so that run's own must be built
            stored = masks.revealed(upgraded(saved["config"]), lambda: config)
            if not config["trust"]:
                built = {name: stored[name] for name in ("model", "task")}
                trust.check(built, path, named=[f"_target_={t}" for t in find_targets(config)])
            theirs = task(stored, saved["data"]["info"], CPU)
        weights.restore(theirs, saved)
        return inside(theirs.state_dict()), others
    return {name: own[name] for name in wanted} | inside(weights.by_name(saved)), others


# ---- The optimizer and the schedule


def optimizer(config: Config, lengths: Mapping[str, Any]) -> OptimizerFactory:
    target = _partial(section := _filled(config)["optimizer"])
    asked_for = inspect.signature(target).parameters
    target.keywords.update(
        {k: v for k, v in lengths.items() if k in asked_for and k not in section}
    )
    return target


def schedule(config: Config, lengths: Mapping[str, Any]) -> Schedule:
    section = _filled(config)["schedule"]
    if "optimizer" not in inspect.signature(_target(section)).parameters:
        return _bound("schedule", section, lengths)()
    if section.get("mode") == "max" and "monitor" not in section:
        raise Refused("schedule.mode is max. Say of what: +schedule.monitor=val/accuracy")
    ours = {key: section[key] for key in SCHEDULER_KEYS if key in section}
    theirs = {key: value for key, value in section.items() if key not in ours}
    return TorchSchedule(**ours, make=partial(_scheduler, theirs, lengths))


def _scheduler(section: Mapping[str, Any], lengths: Mapping[str, Any], optimizer: Any) -> Any:
    """SequentialLR and ChainedScheduler hold further schedulers, which need the optimizer too."""
    given = {"optimizer": optimizer}
    if "schedulers" in section:
        given["schedulers"] = [
            _scheduler(each, lengths, optimizer) for each in section["schedulers"]
        ]
    facts = dict.fromkeys(RUN_LENGTH_ARGUMENTS, lengths["total_steps"])
    facts = ({} if "epochs" in section else facts) | {"steps_per_epoch": lengths["steps_per_epoch"]}
    rest = {key: value for key, value in section.items() if key not in given}
    return _bound("schedule", rest, facts, **given)()


# ---- Callbacks and the tracker


def callbacks(config: Config, info: Mapping[str, Any]) -> Callbacks:
    configured = {}
    for name, section in schema.callbacks(_filled(config)).items():
        key, arguments = f"callbacks.{name}", {k: v for k, v in section.items() if k != "every"}
        # What a constructor draws, such as fixed noise for samples, is the same after a resume.
        seeding.seed_all("callback", config["seed"], name)
        made = _expect(key, _bound(key, arguments, info)(), Callback, "a Callback")
        if getattr(made.on_step, "__func__", None) is Callback.on_step:
            raise Refused(f"{key}: {type(made).__name__} needs an on_step(task, step) method.")
        configured[name] = made, section["every"]
    return Callbacks(configured)


def tracker(config: Config, run_dir: Path, run_id: str, step: int) -> Callable[[], Logger] | None:
    """A function that opens the logger of the `logger` section, for a launch from `step` on."""
    section, config = _filled(config)["logger"], masks.masked(_filled(config))
    if "_target_" in section:
        facts = {"run_dir": run_dir, "run_id": run_id, "config": resolve(as_node(config))}
        make = _bound("logger", section, facts | {"first_step": step + 1})
        return lambda: _expect("logger", make(), Logger, "a Logger")
    return partial(Wandb, run_dir, run_id, config) if section["kind"] == "wandb" else None


# ---- Sections with a `_target_`


def _filled(config: Config) -> Config:
    return with_run_dir(config, config["run_dir"])


def _target(section: Mapping[str, Any]) -> Any:
    return _partial({"_target_": section["_target_"]})


def _partial(section: Mapping[str, Any]) -> Any:
    try:
        return instantiate(as_node(section), _partial_=True, _convert_="all", **ANY_TARGET)
    except InstantiationException as error:  # the user's own error is the one to show
        raise error.__cause__ or error from None


def _bound(
    key: str, section: Mapping[str, Any], facts: Mapping[str, Any], **given: Any
) -> Callable[[], Any]:
    """A section's target, ready to call. Arguments that it leaves open come from `facts`."""
    target = _partial(section)
    target.keywords.update(
        {k: hydra_private.as_plain_partial(v) for k, v in target.keywords.items()}
    )
    signature = inspect.signature(target)
    known = {k: v for k, v in facts.items() if k in signature.parameters and section.get(k) is None}
    try:
        signature.bind(**known, **given)
    except TypeError as error:
        offered = f" Only these are filled in for you: {', '.join(facts)}." if facts else ""
        raise Refused(f"{key}: {error}. Set it in the config.{offered}") from None
    return partial(target, **known, **given)


def _expect(key: str, made: Any, kind: type, wanted: str) -> Any:
    if not isinstance(made, kind):
        raise Refused(f"{key}._target_ must give {wanted}, not a {type(made).__name__}.")
    return made
