"""This extra's use of torch's private interface."""

import torch
from torch import Tensor


def loss_scale_state(scaler: torch.GradScaler, device: torch.device) -> list[Tensor]:
    """The tensors that `scaler.update` changes."""
    if not scaler.is_enabled():
        return []
    if scaler._scale is None:  # it makes them at its first use
        scaler.scale(torch.zeros((), device=device))
    return [tensor for tensor in (scaler._scale, scaler._growth_tracker) if tensor is not None]
