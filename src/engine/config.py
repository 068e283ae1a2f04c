"""The config as the engine sees it: typed, checked and read-only.

Each key has its default and its meaning in conf/, and its type here. A resumed run takes a changed
value, unless the type says `Fixed[...]`. With `Extends[...]`, a change also reopens a finished run.
A key also has a default here if a copy of an earlier release's YAML file lacks it.

A new `trainer.NAME` takes three edits:
1. its default, in conf/trainer/default.yaml;
2. its type, in `TrainerConfig` below;
3. its use, as `trainer.NAME` in loop.py or step.py.
"""

from dataclasses import dataclass
from typing import Literal

from ..utils.rules import Count, Duration, Extends, Fixed, Index, Mode, Name, NotNegative, Positive


@dataclass(frozen=True, kw_only=True)
class TrainerConfig:
    """The keys of conf/trainer/default.yaml. Durations are in seconds."""

    gpus: Count | Literal["auto"]
    nodes: Count | Literal["auto"]
    device: Literal["auto", "cuda", "cpu"]
    strategy: Literal["ddp", "fsdp"] = "ddp"
    shard_ranks: Count | None = None

    max_epochs: Extends[Count | None]
    max_steps: Extends[Count | None]
    max_tokens: Extends[Positive | None] = None
    max_time: Duration | None
    val_every: Count | None
    log_every: Count

    precision: Literal["auto", "fp32", "bf16", "fp16"]
    accumulate: Count
    slices: Fixed[Count | None] = None
    clip_norm: Positive | None
    skip_nonfinite: Index = 0
    compile: bool
    recompute: bool = False
    cuda_graph: bool | Literal["auto"]

    deterministic: bool
    sync_batchnorm: bool
    rank_zero_buffers: bool = False
    find_unused_parameters: bool
    timeout: Duration

    eval_samples: Fixed[Count | None]
    overfit: Fixed[bool]
    profile: bool

    def ranks_in_a_copy(self, world_size: int) -> int:
        """How many ranks share one copy of the model. With 1, there is nothing to shard."""
        return min(self.shard_ranks or world_size, world_size) if self.strategy == "fsdp" else 1


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """The `checkpoint` keys of conf/train.yaml."""

    keep: Count
    keep_every: Count | None = None
    monitor: Fixed[Name | None]
    mode: Fixed[Mode | None]
    every: Count | None
    interval: Duration
    save_frozen: bool = True


@dataclass(frozen=True, kw_only=True)
class EarlyStopConfig:
    """The keys of conf/early_stop/. An experiment may set only some, so they have defaults."""

    monitor: Name = "val/loss"
    mode: Mode = "min"
    patience: Count = 3
    min_delta: NotNegative = 0.0
