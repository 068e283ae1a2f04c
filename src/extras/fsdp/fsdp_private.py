"""This extra's uses of torch's private interface. If a new torch breaks one, mend it here."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from ...utils.torch_private import HOOK_HOLDERS, tree_leaves

SET_DATA = vars(torch._C.TensorBase)["data"].__set__
UNSCALE = torch._amp_foreach_non_finite_check_and_unscale_


def reduce_scatter(own: Tensor, whole: Tensor, *options: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(own, whole, *options)


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """The tensors that a call of one of torch's operators changes."""
    listed = operator._schema.arguments
    given = dict(zip((each.name for each in listed), args, strict=False)) | kwargs
    return tree_leaves([given.get(each.name) for each in listed if _is_written(each)])


def _is_written(argument: Any) -> bool:
    return argument.alias_info is not None and argument.alias_info.is_write


def shards_share_memory(first: Any, second: Any) -> bool:
    return first._local_tensor.untyped_storage() is second._local_tensor.untyped_storage()


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def has_gradient_hooks(weight: Tensor) -> bool:
    return bool(weight._backward_hooks or weight._post_accumulate_grad_hooks)


def _is_of_fsdp(attribute: object) -> bool:
    # Hugging Face's `generate` looks for the second, and then calls collectives.
    marks = ("__composable_api", "_is_fsdp_managed_module")
    return not isinstance(attribute, str) or attribute.startswith(marks)


@contextmanager
def without_fsdp(root: nn.Module, own_hooks: str) -> Iterator[None]:
    """Inside, the modules lack FSDP's class, state and hooks, and the hooks of `own_hooks`."""
    from torch.distributed.fsdp import FSDPModule

    homes = ("torch.distributed.fsdp", own_hooks)
    taken: list[tuple[dict, list, dict]] = []  # a dict of hooks, its order, and FSDP's hooks in it
    classes = {m: type(m) for m in root.modules() if isinstance(m, FSDPModule)}
    for module in root.modules():
        for holder in (vars(module)[name] for name in HOOK_HOLDERS):
            ours = {
                k: h
                for k, h in holder.items()
                if str(getattr(h, "__module__", "")).startswith(homes)
            }
            if ours:
                taken.append((holder, list(holder), {key: holder.pop(key) for key in ours}))
    states = {
        m: {k: vars(m).pop(k) for k in list(vars(m)) if _is_of_fsdp(k)} for m in root.modules()
    }
    for module, kind in classes.items():
        module.__class__ = kind.__bases__[-1]
    yield
    for module, kind in classes.items():
        module.__class__ = kind
    for module, state in states.items():
        vars(module).update(state)
    for holder, order, ours in taken:
        hooks = dict(holder) | ours
        holder.clear()
        holder.update({key: hooks[key] for key in order if key in hooks} | hooks)
