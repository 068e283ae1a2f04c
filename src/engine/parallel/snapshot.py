"""What a forward pass may change in a task, kept so that it can be put back."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from ...utils import torch_private
from .. import python_state
from ..weights import can_be_overwritten


class Snapshot:
    """Of the buffers, the extra state and which object each attribute is; and of `weights`."""

    def __init__(self, modules: list[nn.Module], weights: list[Tensor]) -> None:
        self.dicts = [(d, dict(d)) for module in modules for d in torch_private.namespaces(module)]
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
