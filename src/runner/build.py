"""Config to objects. This is the only place that calls Hydra's `instantiate`."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from torch import nn
from torch.utils.data import Dataset

from ..data.datasets import from_datasets
from ..engine.data import Data, Plan
from ..engine.state import State
from ..engine.step import TrainStep
from ..engine.stopping import Goal, Patience
from ..engine.task import Task
from ..engine.update import Settings
from ..utils import distributed, seeding
from ..utils.errors import Refused
from ..utils.logging.console import say
from .config import PLAN_KEYS, Config, as_node

EVAL_BATCH_LIMIT = 128  # by default; a global batch may not fit on one GPU
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _factory(section: Mapping[str, Any]) -> Any:
    try:
        return instantiate(as_node(section), _partial_=True, _convert_="all")
    except InstantiationException as error:  # the user's own error is the one to show
        raise error.__cause__ or error from None


def _make(name: str, section: Mapping[str, Any], facts: Mapping[str, Any], **given: Any) -> Any:
    """Calls a section's target, and fills each argument that it leaves open from `facts`."""
    factory = _factory(section)
    signature = inspect.signature(factory)
    known = {k: v for k, v in facts.items() if k in signature.parameters and section.get(k) is None}
    try:
        signature.bind(**known, **given)
    except TypeError as error:
        offered = ", ".join(facts) or "nothing"
        raise Refused(
            f"{name}: {error}. Set it in the config; the data offers {offered}."
        ) from None
    return factory(**known, **given)


def data(config: Config, trained_on: Mapping[str, Any] | None = None) -> Data:
    """`trained_on` is a checkpoint's `Data.info`, for data that has to match its model."""
    seeding.seed_all("data")  # not the run's seed: all runs must get the same splits
    section = {key: value for key, value in config["data"].items() if key not in PLAN_KEYS}
    made = _make("data", section, {"trained_on": trained_on})
    made = from_datasets(made) if isinstance(made, Dataset) else made
    if not isinstance(made, Data):
        raise Refused(f"data._target_ must give a Data or a Dataset, not a {type(made).__name__}.")
    return made


def task(
    config: Config,
    info: Mapping[str, Any],
    device: torch.device,
    *,
    restoring: bool = False,
    initialise: Callable[[nn.Module], None] = lambda model: None,
) -> Task:
    """`restoring` tells a model that a checkpoint follows, so it need not fetch any weights."""
    seeding.seed_all("model", config["seed"], device=device)
    facts = {**info, "restoring": restoring}
    model = _make("model", config["model"], facts)
    initialise(model)
    made = _make("task", config["task"], facts, model=model)
    if not isinstance(made, Task):
        raise Refused(f"task._target_ must give a Task, not a {type(made).__name__}.")
    if config["trainer"]["sync_batchnorm"] and distributed.world_size() > 1:
        nn.SyncBatchNorm.convert_sync_batchnorm(made)
    return made.to(device)


def plan(config: Config, device: torch.device) -> Plan:
    batch_size, eval_batch_size, num_workers = (config["data"][key] for key in PLAN_KEYS)
    return Plan(
        seed=config["seed"],
        batch_size=batch_size,
        eval_batch_size=eval_batch_size or min(batch_size, EVAL_BATCH_LIMIT),
        accumulate=config["trainer"]["accumulate"],
        num_workers=num_workers,
        eval_samples=config["trainer"]["eval_samples"],
        rank=distributed.rank(),
        world_size=distributed.world_size(),
        device=device,
    )


def lone_plan(config: Config, device: torch.device) -> Plan:
    """For reading data in this process alone."""
    return replace(plan(config, device), rank=0, world_size=1, num_workers=0)


def precision(config: Config, device: torch.device) -> str:
    if config["trainer"]["precision"] != "auto":
        return config["trainer"]["precision"]
    native_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native_bf16 else "fp32"


def dtype(config: Config, device: torch.device) -> torch.dtype:
    return DTYPES[precision(config, device)]


def train_step(config: Config, task: Task, total: int, plan: Plan) -> TrainStep:
    trainer, cuda = config["trainer"], plan.device.type == "cuda"
    graph = trainer["cuda_graph"]
    if graph == "auto":  # on only where the CUDA tests have passed: see docs/performance.md
        graph = cuda and plan.world_size == 1
    if graph and not cuda:
        say("The step runs eagerly, not as a CUDA graph, because it runs on the CPU.")
    settings = Settings(
        dtype=dtype(config, plan.device),
        clip_norm=trainer["clip_norm"],
        compile=trainer["compile"],
        cuda_graph=graph and cuda,
        find_unused_parameters=trainer["find_unused_parameters"],
    )
    schedule = _make("schedule", config["schedule"], {})
    return TrainStep(task, _factory(config["optimizer"]), schedule, total, plan, settings)


def state(config: Config, train_step: TrainStep) -> State:
    checkpoint, stop = config["checkpoint"], config.get("early_stop")
    patience = Patience(_goal(stop), stop["patience"], stop["min_delta"]) if stop else None
    schedules = [update.schedule for update in train_step.updates.values()]
    return State(_goal(checkpoint), checkpoint["keep"], patience, schedules)


def _goal(section: Mapping[str, Any]) -> Goal:
    return Goal(section["monitor"], section["mode"])
