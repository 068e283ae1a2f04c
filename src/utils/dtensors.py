"""A weight may be a DTensor of torch's: it has the whole shape, but holds only this rank's shard.

With a plain tensor, these functions do nothing. So their callers need not know how it is stored.
"""

from typing import Any

import torch
from torch import Tensor, nn


def is_dtensor(value: Any) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")  # spares a slow import


def in_module(module: nn.Module) -> bool:
    return any(map(is_dtensor, module.parameters()))


def local(tensor: Any) -> Tensor:
    """This rank's shard. It shares the tensor's memory."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def whole(tensor: Any) -> Tensor:
    """All shards, put together. Every rank must call this."""
    if not is_dtensor(tensor):
        return tensor
    with torch.no_grad():
        gathered = tensor.full_tensor()
    return gathered.wait() if hasattr(gathered, "wait") else gathered


def laid_out_like(weight: Any, saved: Any) -> Any:
    """A checkpoint's tensor, sharded as `weight` is. The checkpoint may be sharded in any way."""
    if not (isinstance(saved, Tensor) and isinstance(weight, Tensor)):
        return saved
    if hasattr(saved, "read_into") and saved.shape == weight.shape:  # see shard_files.py
        return saved.read_into(torch.empty_like(weight, dtype=saved.dtype))
    if not is_dtensor(weight) or saved.ndim == 0:
        return saved

    from torch.distributed.tensor import Replicate, distribute_tensor

    mesh, placements = weight.device_mesh, weight.placements  # type: ignore[attr-defined]
    if saved.shape != weight.shape:  # such as Adafactor's sums over rows
        placements = [Replicate()] * mesh.ndim
    return distribute_tensor(saved.contiguous(), mesh, placements, src_data_rank=None).clone()
