"""What a forward pass may change in a task, kept so that it can be put back."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from ...utils import torch_private
from .. import python_state
from ..weights import can_be_overwritten


class Attributes:
    """Which object each attribute is. A change inside such an object is not seen."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self.values = [(module, dict(vars(module))) for module in modules]

    def restore(self) -> None:
        for module, values in self.values:
            vars(module).clear()
            vars(module).update(values)

    def replaced_since(self, earlier: "Attributes") -> set[str]:
        """The numbers, texts and plain tensors that are other ones now, and that no one saves."""
        return {
            f"{type(module).__name__}.{name}"
            for (module, values), (_, old) in zip(self.values, earlier.values, strict=True)
            for name, value in values.items()
            if value is not old.get(name) and not python_state.has_extra_state(module)
            if _is_other_state(value, old.get(name))
        }


def _is_other_state(value: object, old: object) -> bool:
    if isinstance(value, Tensor):
        return not value.requires_grad  # or it is made anew in each step
    return isinstance(value, int | float | str) and (type(value), value) != (type(old), old)


class Snapshot:
    """Of the buffers and the extra state, and of `weights`."""

    def __init__(self, modules: list[nn.Module], weights: list[Tensor]) -> None:
        self.dicts = [(d, dict(d)) for d in map(torch_private.buffer_dict, modules)]
        keeping_more = filter(python_state.has_extra_state, modules)
        self.extra_states = {module: deepcopy(module.get_extra_state()) for module in keeping_more}
        buffers = (
            b for module in modules for b in torch_private.persistent_buffers(module).values()
        )
        tensors = [t for t in (*buffers, *weights) if t is not None and can_be_overwritten(t)]
        self.copies = {tensor: tensor.detach().clone() for tensor in tensors}

    def restore(self) -> None:
        for namespace, content in self.dicts:
            namespace.clear()
            namespace.update(content)
        for module, state in self.extra_states.items():
            module.set_extra_state(deepcopy(state))
        for tensor, copy in self.copies.items():
            if tensor.shape == copy.shape:
                tensor.data.copy_(copy)
            else:
                tensor.data = copy.clone()

    def differs_in(self, weights: list[Tensor]) -> bool:
        return any(w in self.copies and not torch.equal(w, self.copies[w]) for w in weights)
