"""checkpoint.save_frozen=false."""

import copy
import os

import pytest
import torch
from torch import nn

from instep import Phase, evaluate, fit, load_config
from tests import curve
from tests.helpers import assert_same_bits, checkpoint, usable

LEAN = "checkpoint.save_frozen=false"


class PartlyFrozen(curve.Regress):
    """Layer 0 is frozen, and layer 2 thaws after step 6. Three more tensors need no gradient."""

    def __init__(self, model):
        super().__init__(model)
        model[0].requires_grad_(False)
        self.average = copy.deepcopy(model[4]).requires_grad_(False)
        self.unseeded = nn.Parameter(torch.tensor(list(os.urandom(8))) * 1.0, requires_grad=False)

    def phases(self):
        late = {"params": self.model[2].parameters(), "frozen_steps": 6}
        return [Phase([late, {"params": self.model[4].parameters()}])]

    def after_step(self):
        self.average.weight.data.lerp_(self.model[4].weight, 0.5)


class Repeatable(PartlyFrozen):
    def __init__(self, model):
        super().__init__(model)
        del self.unseeded


def test_only_what_is_as_it_was_built_is_left_out():
    curve.train(LEAN, "trainer.max_steps=4", task=PartlyFrozen)
    frozen = {"model.0.weight", "model.0.bias", "average.bias"}
    assert checkpoint("run")["left_out"].keys() == frozen | {"model.2.weight", "model.2.bias"}
    assert checkpoint("run")["task"].keys() == {"average.weight", "unseeded"}
    curve.train(LEAN, task=PartlyFrozen)
    assert checkpoint("run")["left_out"].keys() == frozen


def test_the_run_is_the_one_that_saves_everything():
    test = "data.test={_target_:tests.curve.Curve,size:9,seed:2}"
    # Of equal scores, step 4's wins. So the final test needs layer 2 as it was built.
    settings = [test, "checkpoint.monitor=val/samples"]
    whole = curve.train(*settings, folder="whole", task=Repeatable)
    curve.train(*settings, LEAN, "trainer.max_steps=5", task=Repeatable)
    lean = curve.train(*settings, LEAN, task=Repeatable)
    assert lean.summary["best"]["step"] == 4 and lean.metrics == whole.metrics
    assert lean.summary["weights_hash"] == whole.summary["weights_hash"]
    assert_same_bits(dict(lean.model.state_dict()), dict(whole.model.state_dict()))
    assert evaluate(lean).metrics["test/loss"] == whole.metrics["test/loss"]


def test_what_init_from_has_loaded_is_saved_also_if_its_source_left_it_out():
    source = curve.train(LEAN, folder="source", task=Repeatable)
    curve.train(LEAN, "seed=1", "init_from=source", task=Repeatable)
    assert torch.equal(checkpoint("run")["model"]["0.weight"], source.model[0].weight)


@pytest.mark.gpu
def test_on_a_gpu_neither_changes_the_weights():
    base = ["model=resnet18", "trainer.deterministic=true", "logger=none"]
    base += ["trainer.gpus=1", "data.batch_size=8", "trainer.eval_samples=8", "trainer.max_steps=2"]
    keys = ([], usable(LEAN, "trainer.recompute=true"))
    assert len({fit(load_config([*base, *more])).summary["weights_hash"] for more in keys}) == 1
