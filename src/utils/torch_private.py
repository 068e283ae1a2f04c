"""The engine's uses of torch's private interface. If a new torch breaks one, mend it here.

What only helps to explain a fault gives a neutral answer when torch has changed, so it can never
end a run.
"""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

__all__ = ["tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

_OF_TORCH = frozenset(vars(nn.Module()))
_OF_RNN = _OF_TORCH | {"_flat_weights", "_flat_weight_refs"}  # only its parameters again
BatchNormBase = nn.modules.batchnorm._NormBase
SET_DATA = vars(torch._C.TensorBase)["data"].__set__
UNSCALE = torch._amp_foreach_non_finite_check_and_unscale_


def divide_all_(tensors: list[Tensor], divisor: Tensor) -> None:
    """In place, and with a few GPU kernels for the whole list."""
    if tensors:
        torch._foreach_div_(tensors, divisor)


def add_all_(tensors: list[Tensor], terms: list[Tensor]) -> None:
    torch._foreach_add_(tensors, terms)


def copy_all_(tensors: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(tensors, sources)


def broadcast_coalesced(group: Any, tensors: Sequence[Tensor]) -> None:
    """Sends rank 0's tensors in buckets of 256 MiB, as DDP does at its start."""
    dist._broadcast_coalesced(group, list(tensors), 256 * 2**20, 0)


def all_gather_into(result: Tensor, own: Tensor, *options: Any) -> Any:
    """torch has renamed this and the next, and warns of the old names."""
    return getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(result, own, *options)


def reduce_scatter(own: Tensor, whole: Tensor, *options: Any) -> Any:
    return getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)(own, whole, *options)


def tree_map_by_path(change: Callable[[str, Any], Any], tree: Any) -> Any:
    """`change` gets each leaf after its path, such as "phases/0/optimizer"."""

    def with_path(keys: Any, leaf: Any) -> Any:
        return change("/".join(str(getattr(k, "key", getattr(k, "idx", k))) for k in keys), leaf)

    return _pytree.tree_map_with_path(with_path, tree)


def persistent_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own buffers that its state dict holds, or will hold once they are set."""
    left_out = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if name not in left_out}


def namespace(module: nn.Module) -> dict[str, Any]:
    """All that a module holds, with torch's own dicts of parameters, buffers and hooks."""
    return {name: value for name, value in vars(module).items() if not _is_of_fsdp(name)}


def own_values(module: nn.Module) -> dict[str, Any]:
    """Its attributes, buffers and submodules, without parameters and hooks."""
    left_out = _OF_RNN if isinstance(module, nn.RNNBase) else _OF_TORCH
    found = {k: v for k, v in vars(module).items() if k not in left_out and not _is_of_fsdp(k)}
    return found | module._buffers | module._modules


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
    names = [name for name in _OF_TORCH if name.endswith("_hooks")]
    holders = [vars(module)[name] for module in root.modules() for name in names]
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


def loss_scale_state(scaler: torch.GradScaler, device: torch.device) -> list[Tensor]:
    """The tensors that `scaler.update` changes."""
    if not scaler.is_enabled():
        return []
    scaler.scale(torch.zeros((), device=device))  # it makes them at its first use
    return [tensor for tensor in (scaler._scale, scaler._growth_tracker) if tensor is not None]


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
        for holder in (vars(module)[name] for name in _OF_TORCH if name.endswith("_hooks")):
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


def has_scheduler(optimizer: torch.optim.Optimizer) -> bool:
    """For a clear message."""
    return hasattr(optimizer.step, "_wrapped_by_lr_sched")


def shut_down_workers(loader_iterator: Iterator[Any], *, hurry: bool) -> None:
    """torch waits 5 seconds for each worker that is stuck, which a stopped job does not have."""
    settings = vars(torch.utils.data._utils)
    usual = settings["MP_STATUS_CHECK_INTERVAL"]
    settings["MP_STATUS_CHECK_INTERVAL"] = 0.2 if hurry else usual
    try:
        loader_iterator._shutdown_workers()  # type: ignore[attr-defined]
    finally:
        settings["MP_STATUS_CHECK_INTERVAL"] = usual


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
