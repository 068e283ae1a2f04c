"""What a device can do. The engine asks here, and so runs the same lines on every kind of GPU."""

from functools import cache
from typing import Any

import torch
from torch import Tensor


@cache  # each step asks, and `device.type` is slow
def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def module(device: torch.device) -> Any:
    """Such as `torch.cuda`. It has what `torch.accelerator` lacks."""
    return torch.get_device_module(device.type)


def has_streams(device: torch.device) -> bool:
    """Whether it has CUDA's whole interface: also events, pinned memory and a count of its memory.

    Apple's GPU has not, though from torch 2.16 on it has a `Stream`.
    """
    return is_accelerator(device) and hasattr(module(device), "set_device")


def has_bf16(device: torch.device) -> bool:
    return has_streams(device) and module(device).is_bf16_supported(including_emulation=False)


@cache
def widest_float(device: torch.device) -> torch.dtype:
    """Apple's GPU has no float64."""
    try:
        return torch.empty((), dtype=torch.float64, device=device).dtype
    except TypeError:
        return torch.float32


def fit_for(device: torch.device, tensor: Tensor) -> Tensor:
    """In a dtype that the device has. NumPy and Python's floats make a batch float64."""
    return tensor.to(widest_float(device)) if tensor.dtype == torch.float64 else tensor


def name(device: torch.device) -> str:
    return module(device).get_device_name(device) if has_streams(device) else device.type.upper()
