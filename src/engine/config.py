"""The config as the engine sees it: typed, checked and read-only.

Each key has its default and its meaning in conf/, and its type here. A resumed run takes a changed
value, unless the type says `Fixed[...]`. With `Extends[...]`, a change also reopens a finished run.

A new `trainer.NAME` takes three edits:
1. its default, in conf/trainer/default.yaml;
2. its type, in `TrainerConfig` below;
3. its use, as `trainer.NAME` in loop.py or step.py.
"""

from dataclasses import dataclass
from typing import Literal

from ..utils.rules import Count, Duration, Extends, Fixed, Mode, Name, NotNegative, Positive


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The keys of conf/trainer/default.yaml. Durations are in seconds."""

    gpus: Count | Literal["auto"]
    nodes: Count | Literal["auto"]
    device: Literal["auto", "cuda", "mps", "cpu"]

    max_epochs: Extends[Count | None]
    max_steps: Extends[Count | None]
    max_tokens: Extends[Positive | None]
    max_time: Duration | None
    val_every: Count | None
    log_every: Count

    precision: Literal["auto", "fp32", "bf16", "fp16"]
    accumulate: Count | Literal["auto"]
    clip_norm: Positive | None
    compile: bool

    deterministic: bool
    sync_batchnorm: bool
    rank_zero_buffers: bool
    find_unused_parameters: bool
    timeout: Duration

    eval_samples: Fixed[Count | None]
    overfit: Fixed[bool]


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """The `checkpoint` keys of conf/train.yaml."""

    keep: Count
    keep_every: Count | None
    monitor: Fixed[Name | None]
    mode: Fixed[Mode | None]
    every: Count | None
    interval: Duration


@dataclass(frozen=True, kw_only=True)
class EarlyStopConfig:
    """The keys of conf/early_stop/. An experiment may set only some, so they have defaults."""

    monitor: Name = "val/loss"
    mode: Mode = "min"
    patience: Count = 3
    min_delta: NotNegative = 0.0
