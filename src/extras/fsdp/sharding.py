"""Hands a task to torch's FSDP2, one block at a time, so that no device ever holds all of it."""

import atexit
from collections.abc import Callable, Container, Iterator
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from ...engine import weights
from ...engine.task import Task
from ...utils import activity, distributed, dtensors
from ...utils.deferred import Deferred
from ...utils.errors import Refused, RunFailed, first_few
from . import blocks, fsdp_private

Places = dict[str, tuple[nn.Module, str]]  # by a weight's full name: its module, and its name there


class Root(nn.Module):
    """FSDP gathers a module's weights around its `forward`. This one has all outside the blocks.

    It spans the whole loss, so a task may call any method of its model, and use those weights.
    """

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, compute_loss: Callable[[], Tensor]) -> Tensor:
        return compute_loss()


def units(task: Task) -> Iterator[tuple[str, nn.Module, Places]]:
    """The blocks, and last the root, each with the weights that are gathered for it."""
    places = places_of(task)
    taken: set[nn.Module] = set()
    for name, module in [*blocks.to_shard(task).items(), ("", Root(task))]:
        inside = set(module.modules()) - taken
        taken |= inside
        yield name, module, {key: place for key, place in places.items() if place[0] in inside}


def places_of(task: Task) -> Places:
    split = {n: n.rpartition(".") for n, _ in task.named_parameters(remove_duplicate=False)}
    return {full: (task.get_submodule(path), name) for full, (path, _, name) in split.items()}


def can_be_sharded(weight: Tensor) -> bool:
    """Every rank keeps the others whole, such as a temperature."""
    return weight.ndim > 0 and weight.numel() > 0 and weight.is_floating_point()


def check(task: Task) -> None:
    """Refuses what FSDP cannot train. It needs no values, so it can run before a submission."""
    names: dict[Tensor, str] = {weight: name for name, weight in task.named_parameters()}
    if sparse := weights.with_sparse_gradients(task):
        raise Refused(
            "FSDP cannot shard weights with sparse gradients. Set sparse=False, or "
            f"trainer.strategy=ddp:{first_few(sorted(names[weight] for weight in sparse), 3)}"
        )
    check_hooks(task)
    for name, _, places in units(task):
        own = [getattr(*place) for place in places.values()]
        kinds = {str(w.dtype) for w in own if w.requires_grad and can_be_sharded(w)}
        if len(kinds) > 1:
            raise Refused(
                f"FSDP needs one dtype for the trained weights of {described(name)}, which has "
                f"{' and '.join(sorted(kinds))}. Convert them, and use trainer.precision."
            )


def check_hooks(task: Task) -> None:
    sharded = ((name, w) for name, w in task.named_parameters() if can_be_sharded(w))
    if hooked := [name for name, weight in sharded if fsdp_private.has_gradient_hooks(weight)]:
        raise Refused(
            "Under FSDP, a hook on a weight would never be called. Put it on an activation, or set "
            f"trainer.strategy=ddp:{first_few(hooked, 3)}"
        )


def check_not_pruned(task: Task, saved: Container[str]) -> None:
    for name, _ in task.named_parameters():
        if name not in saved and f"{name}_mask" in saved:
            raise Refused(f"FSDP cannot follow the pruning of {name}. Set trainer.strategy=ddp.")


def described(unit: str) -> str:
    return unit or "the part outside the blocks"


def shard(task: Task, device: torch.device, ranks: int) -> list[tuple[str, Any, Places]]:
    """Takes a task on the host, with rank 0's weights. Returns its `units`, now sharded."""
    check(task)
    found, whole, marks = list(units(task)), set(), {}
    for module in task.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN would move the weights out of FSDP's memory
            vars(module)["flatten_parameters"] = _do_nothing
    with activity.watched("sending the first weights"):
        mesh = _mesh(device, ranks)
        for _, module, places in found:
            old = _bring_to_device(places, device)
            whole |= {w for w in module.parameters() if not can_be_sharded(w)}
            unit: Any = fully_shard(module, mesh=mesh, ignored_params=whole)
            # Sum the gradients. FSDPLoss divides them by the count of all ranks.
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1.0)
            for weight, name in old.items():
                marks[places[name]] = dict(vars(weight))  # such as `no_weight_decay`
                _Replaced.turn_into(weight, name)
    task.to(device)  # the buffers
    for place, attributes in marks.items():
        vars(getattr(*place)).update(attributes)
    return found


def _do_nothing() -> None: ...


def _bring_to_device(places: Places, device: torch.device) -> dict[Tensor, str]:
    """Gives every rank a copy of rank 0's weights. Returns those that it has replaced."""
    copies: dict[Tensor, nn.Parameter] = {}
    names: dict[Tensor, str] = {}
    for name, place in places.items():
        weight = getattr(*place)
        if weight not in copies:
            values = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            if distributed.rank() == 0:
                values.copy_(weight.detach())
            distributed.broadcast([values])
            copies[weight], names[weight] = nn.Parameter(values, weight.requires_grad), name
        setattr(*place, copies[weight])
    return names


class _Replaced(Deferred):
    """A weight from before the sharding. Whoever still holds it would use stale values."""

    path: str

    @classmethod
    def turn_into(cls, weight: Any, path: str) -> None:
        weight.data = weight.new_zeros(()).expand(weight.shape)  # frees rank 0's memory
        weight.__class__, weight.path = cls, path

    def fetch(self, operation: str) -> Tensor:
        raise RunFailed(
            f"The task uses {self.path} through a reference from before FSDP replaced that weight. "
            "Do not keep weights in lists or closures: get them from their module each time."
        )


@cache  # it makes process groups, which serve every later run in this process
def _mesh(device: torch.device, ranks: int) -> DeviceMesh:
    """Each row of the mesh shares one copy of the weights."""
    atexit.register(_mesh.cache_clear)  # before the groups are closed
    group, world_size = distributed.groups.gradients, distributed.world_size()
    if ranks == world_size:
        return DeviceMesh.from_group(group, device.type)
    table = torch.arange(world_size, dtype=torch.int).view(-1, ranks)
    backend = dist.get_backend(group)
    own: list = [
        dist.new_subgroups_by_enumeration(each.tolist(), distributed.NEVER, backend)[0]
        for each in (table.T, table)
    ]
    return DeviceMesh.from_group(own, device.type, table, mesh_dim_names=("replicate", "shard"))


def copies_differ(task: Task, ranks: int) -> bool:
    """With `trainer.shard_ranks`: whether any shard differs from its twin in the first copy."""
    shards = [weight for weight in task.parameters() if dtensors.is_dtensor(weight)]
    own = weights.checksums(shards).nan_to_num().tolist()
    marks = distributed.all_gather_object(hash(tuple(own)))
    return any(mark != marks[rank % ranks] for rank, mark in enumerate(marks))
