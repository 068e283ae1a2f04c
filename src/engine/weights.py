"""A task's tensors in a checkpoint: the model's own state dict, and the rest beside it."""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import prune

from ..utils import devices, dtensors, torch_private
from ..utils.errors import Refused, first_few
from . import modes
from .task import Task

PREFIX = "model."
HASH_THREADS = 8


def buffers_by_name(task: Task) -> dict[str, Tensor]:
    """The buffers that a checkpoint holds."""
    return {
        f"{path}.{name}".lstrip("."): buffer
        for path, module in task.named_modules(remove_duplicate=False)
        for name, buffer in torch_private.persistent_buffers(module).items()
        if buffer is not None
    }


def lazy(module: nn.Module) -> list[str]:
    """The tensors that get their shape from the first batch, and have not got it yet."""
    tensors = (*module.named_parameters(), *module.named_buffers())
    return [name for name, tensor in tensors if is_lazy(tensor)]


def with_sparse_gradients(task: Task) -> set[Tensor]:
    tables = [m for m in task.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    sparse = {weight for weight in task.parameters() if weight.layout != torch.strided}
    return sparse | {table.weight for table in tables if table.sparse}


def values_of(tensor: Tensor) -> Tensor:
    """Of a sparse tensor, those that it stores. Of a sharded one, this rank's."""
    if tensor.layout == torch.strided:
        return dtensors.local(tensor)
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()


def hashes(tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each tensor: the same if, and only if, its type, its shape and all its bits are.

    If any of them is sharded, every rank must call this.
    """

    def of_one(tensor: Tensor) -> str:
        values = tensor.int_repr() if tensor.is_quantized else values_of(tensor)
        hashed = hashlib.sha256(f"{tensor.dtype} {list(tensor.shape)}".encode())
        flat = values.reshape(-1)
        if flat.stride() != (1,):
            flat = flat.clone(memory_format=torch.contiguous_format)
        hashed.update(flat.view(torch.uint8).numpy().data)
        return hashed.hexdigest()[:32]

    found: dict[str, str] = {}
    names = [name for name, value in tensors.items() if isinstance(value, Tensor)]
    with ThreadPoolExecutor(HASH_THREADS) as pool:
        for start in range(0, len(names), HASH_THREADS):  # a few at a time leave the GPU
            some = {
                name: dtensors.whole(tensors[name]).detach().cpu()
                for name in names[start : start + HASH_THREADS]
            }
            found |= dict(zip(some, pool.map(of_one, some.values()), strict=True))
    return found


def short_hash(saved: Mapping[str, Any]) -> str:
    """Of all of a checkpoint's parameters and buffers, also those that it has left out."""
    found = hashes(by_name(saved)) | saved.get("left_out", {})
    return hashlib.sha256(repr(sorted(found.items())).encode()).hexdigest()[:12]


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """Quick, and without waiting for the device: a number for each tensor, to notice a change."""
    sums = [values_of(t.detach()).sum().abs() for t in tensors if not t.is_quantized]
    widened = [each.to(devices.widest_float(each.device)) for each in sums]
    return torch.stack(widened) if sums else torch.zeros(0)


def are_finite(task: Task) -> bool:
    # A finite sum is quicker to find, and proves it. A sum that is not finite may have overflowed.
    checks = [checksums(task.parameters()).isfinite().all()]
    if not checks[0]:
        checks = [values_of(weight).isfinite().all() for weight in task.parameters()]
    # A buffer may hold an infinity on purpose, as an attention mask does.
    buffers = buffers_by_name(task).values()
    checks += [~values_of(b).isnan().any() for b in buffers if b.is_floating_point()]
    return bool(torch.stack(checks).all())


def of(task: Task) -> dict[str, Any]:
    return split(task.state_dict()) | {"buffers": list(buffers_by_name(task))}


def split(state: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "model": {k.removeprefix(PREFIX): v for k, v in state.items() if k.startswith(PREFIX)},
        "task": {k: v for k, v in state.items() if not k.startswith(PREFIX)},
    }


def by_name(saved: Mapping[str, Any]) -> dict[str, Any]:
    return {PREFIX + name: value for name, value in saved["model"].items()} | saved["task"]


def take_shapes(task: Task, saved: Mapping[str, Any]) -> None:
    """Makes room for what training has shaped: lazy weights, and new or grown buffers."""
    modules = dict(task.named_modules(remove_duplicate=False))
    for key, value in by_name(saved).items():
        path, _, name = key.rpartition(".")
        if path not in modules or not isinstance(value, Tensor):
            continue
        module = modules[path]
        present: Any = getattr(module, name, None)
        if is_lazy(present):
            present.materialize(value.shape)
            continue
        is_new = key in saved["buffers"] and not hasattr(module, name)
        is_buffer = name in torch_private.persistent_buffers(module)
        if is_new or (is_buffer and not _can_hold(present, value)):
            module.register_buffer(name, value.to(task.steps_done.device, copy=True))


def _can_hold(buffer: Tensor | None, value: Tensor) -> bool:
    """A buffer that began as a whole number may have become a float."""
    if buffer is None or buffer.shape != value.shape:
        return False
    return buffer.is_floating_point() or buffer.dtype == value.dtype


def _prune_as_saved(task: Task, saved: Mapping[str, Any]) -> None:
    """torch.nn.utils.prune turns `weight` into `weight_orig` and `weight_mask`."""
    for key in dict(task.named_parameters()):
        if key not in saved and f"{key}_orig" in saved and f"{key}_mask" in saved:
            path, _, name = key.rpartition(".")
            prune.identity(task.get_submodule(path), name)


def restore(task: Task, saved: Mapping[str, Any]) -> None:
    # It was saved in training mode. That matters if `eval()` changes weights, as merging LoRA does.
    modes.set_training(task)
    take_shapes(task, saved)
    _prune_as_saved(task, by_name(saved))
    state = task.state_dict()
    if problems := unrestorable(state, saved):
        listed = first_few(list(problems.values()))
        if problems.keys() & saved.get("left_out", {}).keys():
            raise Refused(
                "The checkpoint has left out frozen weights, and the model that is built now has "
                f"other ones:{listed}\nThe base model has changed since. Bring the old one back."
            )
        raise Refused(f"The checkpoint does not fit the model that this code builds:{listed}")
    # `state` also tells each module which version it reads.
    for name, value in by_name(saved).items():
        is_sharded = dtensors.is_dtensor(state[name])
        state[name] = dtensors.laid_out_like(state[name], value) if is_sharded else value
    task.load_state_dict(state)
    task.steps_done.fill_(saved["step"])


def unrestorable(state: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """`misfits` for a whole checkpoint. What it has left out must be in `state` already."""
    left_out = saved.get("left_out", {})
    present = hashes({name: state[name] for name in left_out if name in state})
    other = {
        name: f"{name} differs" for name, each in left_out.items() if present.get(name) != each
    }
    return other | misfits({k: v for k, v in state.items() if k not in left_out}, by_name(saved))


def misfits(wanted: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, str]:
    """Each name that cannot be loaded, with a line that says why."""
    problems = {name: f"{name} is not in this model" for name in saved if name not in wanted}
    for name, value in wanted.items():
        if name not in saved:
            problems[name] = f"{name} is not in the checkpoint"
        elif isinstance(value, Tensor) and not is_lazy(value) and value.shape != saved[name].shape:
            shapes = f"{list(saved[name].shape)} in the checkpoint, {list(value.shape)} here"
            problems[name] = f"{name} is {shapes}"
    return problems
