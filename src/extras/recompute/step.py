"""Each block of the model runs again in the backward pass."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ...engine.step import TrainStep
from ...utils import torch_private
from ...utils.errors import Refused
from ...utils.objects.snapshot import Snapshot
from ...utils.objects.walking import is_block


class RecomputingStep(TrainStep):
    @classmethod
    def prepare(cls, task: nn.Module) -> None:
        super().prepare(task)
        turn_on(task)


def turn_on(task: nn.Module) -> None:
    if not _turn_on_within(task):
        raise Refused(
            "trainer.recompute finds no blocks in this model. Keep them in an nn.ModuleList or an "
            "nn.Sequential, or set trainer.recompute=false."
        )


def _turn_on_within(module: Any) -> int:
    """Returns how many blocks it found."""
    if getattr(module, "supports_gradient_checkpointing", False):  # Hugging Face's know their own
        enable = getattr(module, "activation_checkpointing_enable", None)  # its newer name
        (enable or module.gradient_checkpointing_enable)({"use_reentrant": False})
        return 1
    found = 0
    for child in module.children():
        if is_block(module, child):
            child.forward = partial(_recomputed, child, child.forward)
            found += 1
        else:
            found += _turn_on_within(child)
    return found


def _recomputed(block: nn.Module, forward: Callable, *arguments: Any, **options: Any) -> Any:
    if not (block.training and torch.is_grad_enabled()):
        return forward(*arguments, **options)
    run = partial(forward, **options)
    if not any(map(torch_private.persistent_buffers, block.modules())):
        return checkpoint(run, *arguments, use_reentrant=False)
    before = Snapshot.of(block, with_buffers=True)

    @contextmanager
    def as_the_first_time() -> Iterator[None]:
        """Or BatchNorm would count the batch twice."""
        after = Snapshot.of(block, with_buffers=True)
        before.restore()
        try:
            yield
        finally:
            after.restore()

    def contexts() -> tuple[Any, Any]:
        return nullcontext(), as_the_first_time()

    return checkpoint(run, *arguments, use_reentrant=False, context_fn=contexts)
