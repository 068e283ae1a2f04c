"""Lets validations and callbacks use a sharded task as if it were not sharded.

FSDP makes every forward pass a collective. But the ranks have different numbers of validation
batches, generate texts of different lengths, and leave `score` to rank 0. So here FSDP is switched
off, and each rank gets the whole weights. If they do not fit, it gets each one when it uses it.
"""

import ctypes
import math
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...engine.task import Task
from ...utils import activity, devices, distributed, dtensors, host, signals, torch_private
from ...utils.deferred import Deferred
from ...utils.errors import RunFailed, first_few
from . import fsdp_private
from .sharding import places_of


@contextmanager
def whole_weights(task: Task, *, with_gradients: bool = False) -> Iterator[None]:
    """Every rank enters this."""
    if not dtensors.in_module(task):  # it is inside this already
        yield
        return
    _return_freed_memory(task)
    with _unsharded(task, with_gradients):
        yield
    _return_freed_memory(task)


def _return_freed_memory(task: Task) -> None:
    """On a CPU, glibc would keep the room of the whole weights, and of the steps beside it."""
    if task.steps_done.is_cpu and host.is_linux():
        ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def _unsharded(task: Task, with_gradients: bool) -> Iterator[None]:
    places = places_of(task)
    before = {name: getattr(*place) for name, place in places.items()}
    shards = {w: name for name, w in task.named_parameters() if dtensors.is_dtensor(w)}
    gradients = {w: w.grad for w in shards if with_gradients and w.grad is not None}
    needed = sum(t.numel() * t.element_size() for t in (*shards, *gradients.values()))
    fits = not distributed.all_reduce_max([needed > room(task.steps_done.device)])[0]

    standing_in = _copies(shards) if fits else _on_demand(shards)
    with fsdp_private.without_fsdp(task, own_hooks=__package__), standing_in as stand_ins:
        for weight, gradient in gradients.items() if fits else ():
            stand_ins[weight].grad = dtensors.whole(gradient)
        during = {name: stand_ins.get(weight, weight) for name, weight in before.items()}
        for name, place in places.items():
            setattr(*place, during[name])
        yield
        after = dict(task.named_parameters(remove_duplicate=False))
        if replaced := sorted(n for n in during | after if after.get(n) is not during.get(n)):
            raise RunFailed(
                "These weights were added, replaced or taken away, which FSDP cannot follow. "
                f"Change them in place, or set trainer.strategy=ddp:{first_few(replaced, 3)}"
            )
        for name, place in places.items():
            setattr(*place, before[name].requires_grad_(during[name].requires_grad))


def room(device: torch.device) -> float:
    """The bytes that whole weights may take. The rest is for activations."""
    if devices.has_streams(device):
        gpu = devices.module(device)
        cached = gpu.memory_reserved(device) - gpu.memory_allocated(device)
        return 0.8 * (gpu.mem_get_info(device)[0] + cached)
    neighbours = distributed.hosts().count(socket.gethostname())
    return 0.5 * host.free_memory() / neighbours


@contextmanager
def _copies(shards: dict[Any, str]) -> Iterator[dict[Tensor, nn.Parameter]]:
    from torch.distributed.tensor import distribute_tensor

    copies = {w: nn.Parameter(dtensors.whole(w), w.requires_grad) for w in shards}
    yield copies
    # The copies may have been changed. As under DDP, rank 0's values win.
    distributed.barrier()  # wait here, where the watchdog can tell who is late
    for weight, copy in copies.items():
        own = distribute_tensor(copy.detach(), weight.device_mesh, weight.placements)
        dtensors.local(weight).detach().copy_(dtensors.local(own))


@contextmanager
def _on_demand(shards: dict[Any, str]) -> Iterator[dict[Tensor, nn.Parameter]]:
    supply = _Supply(shards)
    stand_ins: dict[Tensor, Any] = {}
    for number, weight in enumerate(shards):
        absent = stand_ins[weight] = _Absent.shaped(weight.shape, weight.dtype, weight.device)
        absent.supply, absent.number = supply, number
        absent.requires_grad = weight.requires_grad
    distributed.groups.before_waiting = supply.serve
    try:
        yield stand_ins
        supply.serve()
    finally:
        distributed.groups.before_waiting = None


class _Supply:
    """The ranks meet, and gather the first of the weights that any of them wants.

    A rank that has no work left keeps coming to these meetings, until no rank wants a weight.
    """

    def __init__(self, shards: dict[Any, str]) -> None:
        self.shards, self.names = list(shards), list(shards.values())
        self.lent: list[tuple[int, Tensor, int]] = []  # the last few, each with its version

    def serve(self) -> None:
        self.get(math.inf)

    def get(self, wanted: float) -> Any:
        for number, tensor, version in self.lent:
            if torch_private.times_changed(tensor) != version:
                raise too_large(f"change {self.names[number]}")
        with self._in_a_meeting():
            while (chosen := -distributed.all_reduce_max([-wanted])[0]) != math.inf:
                tensor = dtensors.whole(self.shards[int(chosen)])
                if chosen == wanted:
                    version = torch_private.times_changed(tensor)
                    self.lent = [*self.lent[-1:], (int(chosen), tensor, version)]
                    return tensor
        return None

    @contextmanager
    def _in_a_meeting(self) -> Iterator[None]:
        """A stop must not cut it short. And DTensor needs the default group."""
        now, stop, groups = activity.current, signals.stop, distributed.groups
        before = now.slow_work, stop.can_leave, groups.before_waiting, dist.group.WORLD
        now.slow_work, stop.can_leave, groups.before_waiting = "", "", None
        dist.group.WORLD = groups.task
        with torch.inference_mode(False):  # or the tensor would have no version
            yield
        now.slow_work, stop.can_leave, groups.before_waiting, dist.group.WORLD = before


class _Absent(Deferred, nn.Parameter):
    supply: _Supply
    number: int

    def fetch(self, operation: str) -> Tensor:
        name = self.supply.names[self.number]
        if operation.startswith("set ") or operation in ("grad", "__deepcopy__"):
            raise too_large(f"use `{operation.strip('_')}` on {name}")
        return self.supply.get(self.number)

    @property
    def data(self) -> Tensor:
        return self.detach()  # unlike the real `data`, this lets a change be seen

    @data.setter
    def data(self, _: Tensor) -> None:
        self.fetch("set data")

    def __deepcopy__(self, memo: Any) -> Any:
        return self.fetch("__deepcopy__")


def too_large(action: str) -> RunFailed:
    return RunFailed(
        "The whole weights do not fit on one device, so a validation or a callback can only read "
        f"them, and cannot {action}. Do that in after_step(), which gets the shards."
    )
