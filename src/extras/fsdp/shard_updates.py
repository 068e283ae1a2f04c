"""Watches `gradients`, the optimizer and `after_step`, for which the weights are torch's DTensors.

A DTensor drops two kinds of change in silence. `weight.data = x` never reaches the shard. And
`weight[0]` is gathered from the ranks, so it is a copy, and `weight[0].zero_()` zeroes only that.
Also, a sum or a norm stays in parts until it is used, and `.item()` would give this rank's part.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...utils import dtensors, torch_private
from . import fsdp_private


@contextmanager
def updating() -> Iterator[None]:
    """Inside, a plain tensor beside a DTensor counts as one that all ranks have alike."""
    from torch.distributed.tensor.experimental import implicit_replication

    with implicit_replication(), _Functions(), _Operators():
        yield


class _Functions(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == fsdp_private.SET_DATA and dtensors.is_dtensor(args[0]):
            raise RuntimeError(
                "Under FSDP, `weight.data = values` would have no effect. "
                "Write weight.copy_(values), or set trainer.strategy=ddp."
            )
        if func is fsdp_private.UNSCALE:  # for fp16. It asks the first gradient for the ranks
            args = sorted(args[0], key=dtensors.is_dtensor, reverse=True), *args[1:]
        if func in (Tensor.item, Tensor.__bool__, Tensor.__float__, Tensor.__int__):
            args = (dtensors.whole(args[0]),)
        result = func(*args, **kwargs or {})
        return dtensors.whole(result) if _is_number_in_parts(result) else result


def _is_number_in_parts(value: Any) -> bool:
    is_number = dtensors.is_dtensor(value) and value.ndim == 0 and not value.requires_grad
    return is_number and any(each.is_partial() for each in value.placements)


class _Operators(fsdp_private.TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(_is_copy, fsdp_private.written_by(func, args, kwargs or {}))):
            raise RuntimeError(
                "Under FSDP, a part of a weight such as weight[0] is a copy, so this change would "
                "be lost. Change the whole weight, as in weight.mul_(mask), or use a callback."
            )
        result = func(*args, **kwargs or {})
        if func.is_view and dtensors.is_dtensor(args[0]):
            for view in filter(dtensors.is_dtensor, torch_private.tree_leaves(result)):
                shares = fsdp_private.shards_share_memory(view, args[0])
                view.is_gathered_copy = _is_copy(args[0]) or not shares
        return result


def _is_copy(tensor: Tensor) -> bool:
    return getattr(tensor, "is_gathered_copy", False)
