"""Models whose form changes in training. tests/conformance has more."""

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from instep import Callback, Mean, evaluate
from tests.curve import Regress, assert_resumes_exactly, train, weights
from tests.helpers import scores_on

pytestmark = pytest.mark.slow

WITH_TEST = "data.test={_target_:tests.curve.Curve,size:9,seed:2}"


class Rescales(Regress):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("scale", torch.tensor(1))

    def loss(self, batch):
        mean = super().loss(batch)
        if self.training:
            self.scale = 0.9 * self.scale
        return Mean(mean.total * self.scale, mean.count)


def test_a_buffer_that_began_as_a_whole_number_resumes_as_a_float():
    assert_resumes_exactly(task=Rescales)


class AnchorsLate(Regress):
    def after_step(self):
        if self.steps_done == 6:
            self.register_buffer("anchor", torch.ones(3))


def test_the_best_checkpoint_is_tested_even_if_a_buffer_came_after_it():
    run = train(WITH_TEST, "checkpoint.monitor=val/samples", task=AnchorsLate)
    assert run.summary["best"]["step"] == 4
    assert evaluate(run).metrics == scores_on("test", run.metrics)


class Prunes(Callback):
    def on_step(self, task, step):
        prune.l1_unstructured(task.model[0], "weight", amount=2)


def test_torchs_pruning_resumes_exactly_and_is_evaluated(capsys):
    callback = f"+callbacks.prune={{_target_:{__name__}.Prunes,every:3}}"
    assert_resumes_exactly(WITH_TEST, "optimizer=adamw", callback)
    assert (weights("broken")["0.weight_mask"] == 0).sum() == 4
    assert evaluate("broken").metrics == scores_on(
        "test", train(WITH_TEST, "optimizer=adamw", callback, folder="whole").metrics
    )
    assert "added or taken away" not in capsys.readouterr().err


class Reparametrises(Callback):
    def on_step(self, task, step):
        parametrizations.weight_norm(task.model[0])


def test_any_other_change_of_parameters_gets_a_warning(capsys):
    train(f"+callbacks.norm={{_target_:{__name__}.Reparametrises,every:8}}")
    assert "added or taken away in training" in capsys.readouterr().err
