"""trainer.recompute."""

import pytest
import torch
from torch import nn

from instep import Refused
from instep.extras.recompute import step as recompute
from tests import curve
from tests.helpers import assert_same_run


def blocks():
    def block(width):
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(width, 6))
        return nn.Sequential(layer, nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Tanh())

    return nn.Sequential(block(4), block(6), nn.Linear(6, 1))


def test_recomputing_gives_the_same_bits_with_dropout_and_buffers():
    curve.train(folder="plain", model=blocks)
    curve.train("trainer.recompute=true", model=blocks)
    assert_same_run("run", "plain")


def test_recomputing_keeps_less_for_the_backward_pass():
    from torchvision.models import resnet18

    def kept(model):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), print):
            model(torch.zeros(2, 3, 32, 32))
        return len(sizes)

    model = resnet18()
    before = kept(model)
    recompute.turn_on(model)
    assert kept(model) < before / 4


def test_a_model_without_blocks_is_refused():
    with pytest.raises(Refused, match="finds no blocks"):
        curve.train("trainer.recompute=true")
