"""Mixed precision: what `trainer.precision` means on a device."""

from contextlib import AbstractContextManager, nullcontext

import torch

from ..utils import devices
from .config import TrainerConfig

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def name(trainer: TrainerConfig, device: torch.device) -> str:
    if trainer.precision != "auto":
        return trainer.precision
    return "bf16" if devices.has_bf16(device) else "fp32"


def dtype(trainer: TrainerConfig, device: torch.device) -> torch.dtype:
    return DTYPES[name(trainer, device)]


def autocast(device: torch.device, dtype: torch.dtype) -> AbstractContextManager:
    if dtype == torch.float32:
        return nullcontext()
    return torch.autocast(device.type, dtype, cache_enabled=False)  # a graph cannot hold the cache
