"""Training mode and eval mode. A module's own `train()` is called for every switch."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn


def frozen_in_eval_mode(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The largest parts that are in eval mode and have parameters, all of them frozen."""
    for name, part in module.named_children():
        trainable = [weight.requires_grad for weight in part.parameters()]
        if trainable and not any(trainable) and not part.training:
            yield prefix + name, part
        else:
            yield from frozen_in_eval_mode(part, f"{prefix}{name}.")


def set_training(task: nn.Module) -> None:
    """Training mode for all, except for frozen parts in eval mode, such as a teacher."""
    parts = [part for _, part in frozen_in_eval_mode(task)]
    kept = [(module, module.training) for part in parts for module in part.modules()]
    task.train()
    restore(kept)


def restore(modes: Iterable[tuple[nn.Module, bool]]) -> None:
    """Parents must come before their children, since `train` switches those too."""
    for module, training in modes:
        if module.training != training:
            module.train(training)


@contextmanager
def eval_mode(task: nn.Module) -> Iterator[None]:
    """Eval mode and no gradients. Afterwards, each module is in the mode that it was in."""
    before = [(module, module.training) for module in task.modules()]
    try:
        task.eval()
        with torch.no_grad():
            yield
    finally:
        restore(before)
