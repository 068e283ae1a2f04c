"""optimizer=muon."""

import pytest
import torch
from torch import nn
from torch.optim import AdamW

from instep.extras.muon import muon
from instep.models.mlp import MLP
from tests import curve
from tests.curve import Regress, assert_resumes_exactly, train, weights
from tests.engine.test_optimizers import (
    PASSES,
    pytestmark,  # noqa: F401
    with_embedding,
)


class CountsPasses(Regress):
    def loss(self, batch):
        PASSES.append(batch) if self.training else None
        return super().loss(batch)


def test_muon_matches_torchs_two_optimizers_with_one_pass_a_step():
    train("optimizer.lr=0", "trainer.max_steps=1", folder="start")
    PASSES.clear()
    train("optimizer=muon", "optimizer.lr=0.01", task=CountsPasses)
    assert len(PASSES) == 8

    model = curve.mlp()
    model.load_state_dict(weights("start"))
    hidden = [model[0].weight, model[2].weight]
    rest = [model[0].bias, model[2].bias, *model[4].parameters()]
    optimizers = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        AdamW(rest, 0.01, betas=(0.9, 0.95), fused=True),
    ]
    for inputs, targets in PASSES:
        model.zero_grad()
        ((model(inputs) - targets).square().sum() / len(inputs)).backward()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(weights("run"), dict(model.state_dict()))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_muon_resumes_exactly(precision):
    assert_resumes_exactly(
        "optimizer=muon", f"trainer.precision={precision}", "trainer.clip_norm=1"
    )


@pytest.mark.parametrize(
    ("model", "hidden"),
    [
        (with_embedding([nn.Linear(4, 9)]), [(8, 4), (4, 8)]),
        (with_embedding([]), [(8, 4), (4, 8)]),  # it reads its output off the embedding
        (MLP([5], num_classes=2, hidden=7), [(7, 5)]),
    ],
)
def test_muon_leaves_embeddings_and_the_output_layer_to_adamw(model, hidden):
    groups = [{"params": list(model.parameters())}]
    made = muon(groups, Regress(model), lr=0.1, weight_decay=0, momentum=0.9, betas=[0.9, 0.9])
    (for_hidden,) = [part for part in made.parts if isinstance(part, torch.optim.Muon)]
    assert [tuple(weight.shape) for weight in for_hidden.param_groups[0]["params"]] == hidden
