"""Keeps the ranks' copies of the task equal, where equal gradients are not enough for that.

Each rank updates buffers from its own samples. An optimizer or a task may also change the weights
with random numbers, or from the rank's own batch. In both cases, rank 0's values win.
"""

from collections.abc import Iterable

import torch
from torch import nn

from ...utils import distributed, dtensors, torch_private
from ...utils.logging.console import say
from ..task import Task
from ..weights import checksums


class Replicas:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.steps = 0  # of this launch
        self.weights_drift = False
        self.read_in_training: list[nn.Module] = []  # modules whose buffers a step depends on

    def after_step(self) -> None:
        if not distributed.connected():
            return
        self.steps += 1
        if self.steps == 1:
            # A layer may set itself up from its first batch, and may add buffers then.
            self.broadcast_parameters()
            # BatchNorm does not read its statistics in training, so they wait for `synchronize`.
            self.read_in_training = [
                module
                for module in self.task.modules()
                if torch_private.persistent_buffers(module)
                and not isinstance(module, torch_private.BatchNormBase)
            ]
        elif self.weights_drift or self.steps == 2:
            self.undo_drift()
        if self.read_in_training:
            self.broadcast_buffers(self.read_in_training)

    def synchronize(self) -> None:
        if distributed.connected():
            self.broadcast_buffers(self.task.modules())
            if not self.weights_drift:
                self.undo_drift()

    def broadcast(self) -> None:
        if distributed.connected():
            self.broadcast_parameters()
            self.broadcast_buffers(self.task.modules())

    def _dense_parameters(self) -> list[torch.Tensor]:
        dense = (weight for weight in self.task.parameters() if weight.layout == torch.strided)
        return [weight.data for weight in dense if not dtensors.is_dtensor(weight)]

    def broadcast_parameters(self) -> None:
        distributed.broadcast(self._dense_parameters())

    def checksums(self) -> list[float]:
        return checksums(self._dense_parameters()).tolist()

    def undo_drift(self) -> None:
        if not self.weights_drift:
            if distributed.all_equal(self.checksums()):
                return
            self.weights_drift = True
            say(
                "The task or the optimizer changes the weights differently on each rank. From now "
                "on, all ranks take rank 0's after every step."
            )
        self.broadcast_parameters()

    def broadcast_buffers(self, modules: Iterable[nn.Module]) -> None:
        holders = list(modules)
        buffers = {
            (number, name): buffer
            for number, module in enumerate(holders)
            for name, buffer in torch_private.persistent_buffers(module).items()
            if buffer is not None and buffer.layout == torch.strided
        }
        forms = {key: (buffer.shape, buffer.dtype) for key, buffer in buffers.items()}
        if not distributed.all_equal(forms):  # a buffer may grow, as a memory bank does
            wanted = distributed.all_gather_object(forms)[0]
            for (number, name), (shape, dtype) in wanted.items():
                if forms.get((number, name)) != (shape, dtype):
                    buffers[number, name] = self.task.steps_done.new_empty(shape, dtype=dtype)
                    holders[number].register_buffer(name, buffers[number, name])
            buffers = {key: buffers[key] for key in wanted}
        distributed.broadcast([buffer.data for buffer in buffers.values()])
