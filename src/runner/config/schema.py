"""Every config key, with its type and its rule on resume. The defaults are in conf/.

The sections that the engine reads are typed in engine/config.py, and the others here. The checks,
the rules for resuming and the table in docs/config.md all follow from these classes.
"""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from typing import (
    Annotated,
    Any,
    Literal,
    Required,
    TypedDict,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from pydantic import Field, TypeAdapter

from ... import extras
from ...engine.config import CheckpointConfig, EarlyStopConfig, TrainerConfig
from ...utils.rules import (
    Count,
    Duration,
    Extends,
    Fixed,
    Fraction,
    Free,
    Index,
    Movable,
    Name,
    NotNegative,
    OnResume,
)
from . import Config

Label = Name | Index | None  # some sites number their accounts


class DataKeys(TypedDict, total=False):
    """The other keys of `data` are the arguments of its `_target_`."""

    batch_size: Required[Count]
    eval_batch_size: Required[Free[Count | None]]
    num_workers: Required[Free[Index]]
    skip_unreadable: Free[Index]
    root: Movable[Any]
    labels: Movable[Any]
    ignore: Movable[Any]
    mirror: Free[Any]
    tokenizer_options: Free[Any]


class OptimizerKeys(TypedDict, total=False):
    """torch's signatures do not say what these may be."""

    _target_: Fixed[Any]
    lr: NotNegative
    weight_decay: NotNegative
    momentum: NotNegative
    betas: Annotated[
        list[Fraction], Field(min_length=2, description="a list of numbers from 0 to below 1")
    ]


class LoggerKeys(TypedDict, total=False):
    """Of the built-in loggers. A section with a `_target_` has that target's arguments instead."""

    kind: Required[Literal["wandb", "none"]]
    project: Label
    entity: Label
    name: Label
    group: Label
    tags: list[Name]
    mode: Literal["online", "offline"] | None
    upload_best: bool


class LauncherKeys(TypedDict, total=False):
    kind: Required[Literal["local", "torchrun", "slurm"]]
    address: Name | None
    port: Annotated[int, Field(ge=1, le=65535)]
    node_rank: Index | None
    time: Duration
    partition: Label
    account: Label
    qos: Label
    constraint: Label
    gpu_type: Label
    mem: Label
    cpus_per_gpu: Count
    options: list[Name]
    rehearse: bool
    restarts: Required[Index]


class RunKeys(TypedDict, total=False):
    seed: Required[Fixed[Index]]
    run_dir: Required[Name | None]
    resume: Required[Name | None]
    init_from: Required[Fixed[Name | None]]
    init_part: Required[Fixed[Name | None]]
    trust: Required[bool]
    trainer: TrainerConfig
    checkpoint: CheckpointConfig
    early_stop: Extends[EarlyStopConfig]
    data: Fixed[DataKeys]
    model: Fixed[Any]
    task: Fixed[Any]
    optimizer: OptimizerKeys
    logger: LoggerKeys
    launcher: LauncherKeys


class EvalKeys(TypedDict):
    ckpt: Name
    split: Name | None


TARGET_SECTIONS = ("data", "model", "task", "optimizer", "schedule")  # checked by their signatures
OVERLAYS = ("experiment", "debug", "local", "sweep")  # groups that set keys of other sections
LENGTHS = ("max_steps", "max_tokens", "max_epochs")  # of `trainer`; the first that is set counts
FREE_SECTION = "vars"
# The keys inside these are checked against their targets, or not at all.
OPEN_SECTIONS = (*TARGET_SECTIONS, FREE_SECTION, "callbacks")
PATHS = ("run_dir", "resume", "init_from", "ckpt", "data.root", "data.labels")


@dataclass(frozen=True)
class Key:
    annotation: Any
    required: bool
    on_resume: OnResume | None  # None: as for the section that holds it


def _walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Key]]:
    for name, annotation in get_type_hints(section, include_extras=True).items():
        required = is_dataclass(section) and not hasattr(section, name)  # it has no default
        if get_origin(annotation) is Required:
            required, (annotation,) = True, get_args(annotation)
        inner, *notes = (
            get_args(annotation) if get_origin(annotation) is Annotated else [annotation]
        )
        rule = next((note for note in notes if isinstance(note, OnResume)), None)
        if is_dataclass(inner) or is_typeddict(inner):
            yield from _walk(inner, f"{prefix}{name}.")
            inner = Any
        yield prefix + name, Key(Any if inner is Any else annotation, required, rule)


_OF_EXTRAS = {key: each.type for key, each in extras.KEYS.items()}
_ExtraKeys = TypedDict("_ExtraKeys", _OF_EXTRAS, total=False)  # type: ignore[misc]
_ENTRIES = dict(_walk(RunKeys)) | dict(_walk(_ExtraKeys))  # sections too
_ABSENT = [key for key, each in extras.KEYS.items() if each.extra not in extras.present()]
KEYS = {n: key for n, key in _ENTRIES.items() if key.annotation is not Any and n not in _ABSENT}
EVAL_KEYS = dict(_walk(EvalKeys))


def on_resume(key: str) -> OnResume:
    """The rule of the key itself, or else of the nearest section around it."""
    while key:
        if key in _ENTRIES and (rule := _ENTRIES[key].on_resume):
            return rule
        key = key.rpartition(".")[0]
    return OnResume.APPLIED


def accumulate(config: Config) -> int:
    """The pieces that a rank cuts its batch in. `auto` begins with one."""
    wish = config["trainer"]["accumulate"]
    return 1 if wish == "auto" else wish


def callbacks(config: Config) -> dict[str, Any]:
    """The callbacks that are on. `callbacks.NAME=null` turns one off."""
    return {
        name: each for name, each in (config.get("callbacks") or {}).items() if each is not None
    }


def target_sections(config: Config) -> dict[str, Any]:
    """By key: each section whose keys are the arguments of its `_target_`."""
    sections = {name: config.get(name) for name in TARGET_SECTIONS}
    if has_own_logger(config):
        sections["logger"] = config["logger"]
    return sections | {f"callbacks.{name}": each for name, each in callbacks(config).items()}


def length_key(config: Config) -> str:
    """The key of `trainer` that decides how long the run is."""
    return next(key for key in LENGTHS if config["trainer"][key])


def has_own_logger(config: Config) -> bool:
    return isinstance(config.get("logger"), dict) and "_target_" in config["logger"]


# ---- The typed objects, from a config that has passed the checks

_TRAINER = TypeAdapter(TrainerConfig)
_CHECKPOINT = TypeAdapter(CheckpointConfig)
_EARLY_STOP: TypeAdapter[EarlyStopConfig | None] = TypeAdapter(EarlyStopConfig | None)


def trainer(config: Config) -> TrainerConfig:
    return _TRAINER.validate_python(config["trainer"])


def checkpoint(config: Config) -> CheckpointConfig:
    return _CHECKPOINT.validate_python(config["checkpoint"])


def early_stop(config: Config) -> EarlyStopConfig | None:
    return _EARLY_STOP.validate_python(config.get("early_stop") or None)
