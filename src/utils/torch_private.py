"""The engine's uses of torch's private interface. If a new torch breaks one, mend it here.

What only helps to explain a fault gives a neutral answer when torch has changed, so it can never
end a run.
"""

import signal
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

_OF_TORCH = frozenset(vars(nn.Module()))
_OF_RNN = _OF_TORCH | {"_flat_weights", "_flat_weight_refs"}  # only its parameters again
HOOK_HOLDERS = [name for name in _OF_TORCH if name.endswith("_hooks")]  # of a module
BatchNormBase = nn.modules.batchnorm._NormBase


def divide_all_(tensors: list[Tensor], divisor: Tensor) -> None:
    """In place, and with a few GPU kernels for the whole list."""
    if tensors:
        torch._foreach_div_(tensors, divisor)


def broadcast_coalesced(group: Any, tensors: Sequence[Tensor]) -> None:
    """Sends rank 0's tensors in buckets of 256 MiB, as DDP does at its start."""
    dist._broadcast_coalesced(group, list(tensors), 256 * 2**20, 0)


def all_gather_into(result: Tensor, own: Tensor, *options: Any) -> Any:
    """torch has renamed it, and warns of the old name."""
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(result, own, *options)


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that its state dict holds, or will hold once they are set."""
    left_out = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name not in left_out}


def namespace(module: nn.Module) -> dict[str, Any]:
    """All that a module holds, with torch's own dicts of parameters, buffers and hooks."""
    return {name: value for name, value in vars(module).items() if not _is_a_mark(name)}


def own_values(module: nn.Module) -> dict[str, Any]:
    """Its attributes, buffers and submodules, without parameters and hooks."""
    left_out = _OF_RNN if isinstance(module, nn.RNNBase) else _OF_TORCH
    found = {k: v for k, v in vars(module).items() if k not in left_out and not _is_a_mark(k)}
    return found | module._buffers | module._modules


def _is_a_mark(attribute: object) -> bool:
    """torch's distributed wrappers keep their own state on a module, under such a name."""
    return not isinstance(attribute, str) or attribute.startswith("__composable_api")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def is_buffer(module: nn.Module, name: str) -> bool:
    return name in module._buffers


def home_of(module: nn.Module, name: str, value: Any) -> dict[str, Any]:
    """The dict in which `module` keeps this attribute, buffer or submodule."""
    if name not in _OF_TORCH:  # a module that is still being put together lacks those dicts
        if name in vars(module).get("_buffers", ()):
            return module._buffers
        if name in vars(module).get("_modules", ()):
            return module._modules
        if isinstance(value, nn.Module) and "_modules" in vars(module):
            vars(module).pop(name, None)
            return module._modules
    return vars(module)


def hooks(root: nn.Module) -> list[Any]:
    """Of all its modules and weights."""
    holders = [vars(module)[name] for module in root.modules() for name in HOOK_HOLDERS]
    for weight in root.parameters():
        holders += [weight._backward_hooks or {}, weight._post_accumulate_grad_hooks or {}]
    return [hook for holder in holders for hook in holder.values()]


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _global_optimizer_pre_hooks or _global_optimizer_post_hooks)


def base_of_view(value: object) -> Tensor | None:
    """The tensor whose memory a plain view shares, if that is no weight."""
    if type(value) is not Tensor or value.requires_grad or type(value._base) is not Tensor:
        return None
    return value._base if value._base.dtype == value.dtype else None


def times_changed(tensor: Tensor) -> int:
    """Rises with every change in place."""
    return tensor._version


def gradient_marks(weights: Sequence[Tensor]) -> list[int | None]:
    """Changes when a gradient is made, added to or cleared."""
    return [None if (gradient := w.grad) is None else gradient._version for w in weights]


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """For a clear message."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def shut_down_workers(loader_iterator: Any) -> None:
    """Meanwhile, torch does not take a worker that is killed for an error."""
    if getattr(loader_iterator, "_worker_pids_set", False):
        torch.utils.data._utils.signal_handling._remove_worker_pids(id(loader_iterator))
        loader_iterator._worker_pids_set = False
    loader_iterator._shutdown_workers()


def be_killed_with_parent() -> None:
    """torch's launcher has asked Linux for SIGINT then, which would pass for Ctrl-C."""
    torch.multiprocessing._prctl_pr_set_pdeathsig(signal.SIGKILL)  # type: ignore[attr-defined]


def import_for_optimizers() -> None:
    """What the first optimizer would import. Forked ranks then share one import."""
    with suppress(ImportError):
        import torch._dynamo  # noqa: F401


def collectives_entered(group: Any) -> int:
    """For the report of a hang."""
    with suppress(Exception):
        backends = [group._get_backend(device) for device in group._device_types]
        return sum(backend._get_sequence_number_for_group() for backend in backends)
    return 0


def has_unsynced_gradients(ddp: Any) -> bool:
    """For a clear message. Without it, DDP raises an error of its own in the next step."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    except (AttributeError, TypeError):
        pass
    return False
