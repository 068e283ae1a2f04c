"""The independent answer: one process and ordinary PyTorch. Only the order of samples is ours."""

import copy
import functools

import torch

from instep import Plan
from tests.conformance.table import CASES

STEPS, VAL_EVERY, BATCH = 8, 4, 10


def batch_of(case, dataset, indices):
    samples = [sample for index in indices if (sample := dataset[int(index)]) is not None]
    return case.collate(samples) if samples else None


@functools.cache
def plain_loop(name):
    """The weights to save after the last step, and the validation loss at each validation."""
    case = CASES[name]
    model, train, val = case.new_model().train(), case.data(96), case.data(23, seed=1)
    order = Plan(seed=0, batch_size=BATCH, eval_batch_size=4).train_indices(len(train), 0)
    pairs = case.optimizers(model) if case.optimizers else [(model.parameters(), case.optimizer)]
    optimizers = [make([p for p in weights if p.requires_grad]) for weights, make in pairs]
    scheduler = case.scheduler and case.scheduler(optimizers[0])
    if hasattr(optimizers[0], "train"):
        optimizers[0].train()
    losses = []

    for step in range(1, STEPS + 1):
        if case.thaw:
            model.get_submodule(case.thaw[0]).requires_grad_(step > case.thaw[1])
        model.zero_grad()
        batch = batch_of(case, train, next(order))
        total, count = (0, 0) if batch is None else case.loss(model, batch)
        if count:
            (total / count).backward()
        else:  # a batch without labels has a gradient of zero
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight)
        for optimizer in optimizers:
            optimizer.step()
        if scheduler and step < STEPS:
            scheduler.step()

        if step % VAL_EVERY == 0:
            scored = model
            if hasattr(optimizers[0], "eval"):
                scored, switched = copy.deepcopy((model, optimizers[0]))
                switched.eval()
            with torch.no_grad():
                total, count = case.loss(scored.eval(), batch_of(case, val, range(len(val))))
            losses.append(float(total / count))
            scored.train()
    return {k: v for k, v in scored.state_dict().items() if torch.is_tensor(v)}, losses
