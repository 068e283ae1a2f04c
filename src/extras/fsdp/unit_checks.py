"""Watches one FSDP unit: a block, or the root. Inside its `forward`, its weights are whole copies.

FSDP throws those copies away afterwards, so a change to them would be lost in silence.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ...engine import weights
from ...utils import dtensors, torch_private
from ...utils.errors import RunFailed, first_few
from . import fsdp_private
from .lockstep import GATHER, REDUCE, AllGather, Lockstep, ReduceScatter, own_backward
from .sharding import Places


class UnitChecks:
    def __init__(self, number: int, module: Any, places: Places, lockstep: Lockstep) -> None:
        self.number, self.lockstep = number, lockstep
        self.places = {k: p for k, p in places.items() if dtensors.is_dtensor(getattr(*p))}
        self.shards = {name: getattr(*place) for name, place in self.places.items()}
        self.compares_values = True  # which waits for the GPU
        self.hooked: dict[str, None] = {}
        self.with_gradient: set[str] = set()
        module.set_custom_all_gather(AllGather(partial(lockstep.post, GATHER, number)))
        module.set_custom_reduce_scatter(ReduceScatter(self._announce_gradients))
        # These run inside FSDP's own hooks.
        module.register_forward_pre_hook(torch.compiler.disable(self._before_forward))
        module.register_forward_hook(torch.compiler.disable(self._after_forward), prepend=True)

    def _before_forward(self, *_: Any) -> None:
        self.copies = {name: getattr(*place) for name, place in self.places.items()}
        self.before = self._marks()
        self.trained = {name: copy.requires_grad for name, copy in self.copies.items()}
        for name, copy in self.copies.items():
            if copy.requires_grad and name not in self.hooked:
                self.hooked[name] = None
                copy.register_post_accumulate_grad_hook(partial(self._note_gradient, name))

    def _after_forward(self, _: nn.Module, inputs: Any, outputs: Any) -> Any:
        now = self._marks()
        if changed := [name for name, mark in self.before.items() if now[name] != mark]:
            raise RunFailed(
                "The loss changes these weights, and FSDP would lose the change. Make it in "
                "after_step(), keep the values in a buffer, or set trainer.strategy=ddp:"
                + first_few(changed, 3)
            )
        for name, copy in self.copies.items():
            if copy.requires_grad != self.trained[name]:  # the loss has frozen it by hand
                self.shards[name].requires_grad_(copy.requires_grad)

        # An operation in place on a view would take away the hook that starts FSDP's backward.
        if any(map(_is_view, torch_private.tree_leaves(outputs))):
            return torch_private.tree_map(lambda t: t.clone() if _is_view(t) else t, outputs)
        return None

    def _marks(self) -> dict[str, tuple]:
        """A change in place through `.data` shows only in the values."""
        values = [0.0] * len(self.copies)
        if self.compares_values:
            values = weights.checksums(self.copies.values()).nan_to_num().tolist()
        pairs = zip(self.copies.items(), values, strict=True)
        return {n: (torch_private.times_changed(w), w.data_ptr(), value) for (n, w), value in pairs}

    def _note_gradient(self, name: str, _: Tensor) -> None:
        if self.lockstep.is_in_loss:
            raise own_backward()
        self.with_gradient.add(name)

    def _announce_gradients(self) -> None:
        without = [name for name in self.hooked if name not in self.with_gradient]
        self.with_gradient = set()
        self.lockstep.post(REDUCE, self.number, without)


def _is_view(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and fsdp_private.is_view(value)
