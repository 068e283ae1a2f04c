"""`optimizer=muon`: Muon for the hidden matrices, and AdamW for the rest."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...engine.optimizers import Group, build
from ...engine.task import Task
from ...utils.errors import Refused
from ...utils.logging.console import say


def muon(
    groups: list[Group],
    task: Task,
    lr: float,
    weight_decay: float,
    momentum: float,
    betas: Sequence[float],
) -> Optimizer:
    """Muon's update is scaled to the size of AdamW's, so one rate serves both."""
    shared: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay}
    for_hidden = partial(
        torch.optim.Muon, **shared, momentum=momentum, adjust_lr_fn="match_rms_adamw"
    )
    for_rest = partial(torch.optim.AdamW, **shared, betas=(betas[0], betas[1]))

    weights = {weight for group in groups for weight in group["params"]}
    hidden = _hidden_matrices(task, weights)
    if not hidden:
        raise Refused("The model has no hidden matrix for Muon to train. Use optimizer=adamw.")
    say(f"Muon trains {len(hidden)} of the {len(weights)} weight tensors, and AdamW the rest")
    divided = []
    for group in groups:
        for factory in (for_hidden, for_rest):
            own = [w for w in group["params"] if (w in hidden) == (factory is for_hidden)]
            if own:
                divided.append(group | {"params": own, "optimizer": factory})
    return build(for_rest, divided, task)


def _hidden_matrices(task: Task, trained: set[Tensor]) -> set[Tensor]:
    """The model's weight matrices, except embeddings and the output layer."""
    matrices, embeddings = [], set()
    for module in task.model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, nn.Embedding | nn.EmbeddingBag):
                embeddings.add(weight)
            elif weight in trained and "weight" in name and weight.ndim == 2:
                matrices.append(weight)
    # The output layer is the last one, unless the model reads its output off an embedding.
    widths = {embedding.shape[1] for embedding in embeddings}
    if matrices and matrices[-1].shape[0] not in widths:
        matrices.pop()
    return {matrix for matrix in matrices if matrix.is_floating_point()} - embeddings
