"""Which parts train, and in which mode. tests/conformance has the results of `frozen_steps`."""

from pathlib import Path

import pytest
import torch
from torch import nn

from instep import Mean, Phase, Refused, RunFailed
from instep.engine import modes
from tests import curve
from tests.curve import Regress, assert_resumes_exactly, train, weights
from tests.helpers import assert_same_run, checkpoint

pytestmark = pytest.mark.slow


def block():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())


def in_eval_mode(root):
    return {name for name, module in root.named_modules() if not module.training}


def test_only_frozen_parts_that_were_in_eval_mode_stay_in_it():
    parts = {name: block() for name in ("teacher", "noisy", "awake", "pretrained", "part")}
    root = nn.ModuleDict(parts | {"dropout": nn.Dropout()}).eval()
    for part in (root.teacher, root.noisy, root.awake, root.part[0]):
        part.requires_grad_(False)
    root.noisy[2].train()
    root.awake.train()
    expected = {"teacher", "teacher.0", "teacher.1", "teacher.2", "noisy", "noisy.0", "noisy.1"}
    modes.set_training(root)
    assert in_eval_mode(root) == expected | {"part.0"}
    with modes.eval_mode(root):
        assert not any(module.training for module in root.modules())
    assert in_eval_mode(root) == expected | {"part.0"}


class Distils(Regress):
    def __init__(self, model):
        super().__init__(model)
        self.teacher = block().requires_grad_(False).eval()

    def loss(self, batch):
        return super().loss((self.teacher(batch[0]), batch[1]))


def test_a_teacher_keeps_its_statistics_and_is_named():
    train(task=Distils)
    assert checkpoint("run")["task"]["teacher.1.num_batches_tracked"] == 0
    assert "Frozen, and kept in eval mode: teacher\n" in Path("run/log.txt").read_text()


def pretrained():
    return nn.Sequential(block(), nn.Linear(4, 1)).eval()


class ThawsLater(Regress):
    def phases(self):
        backbone = {"params": self.model[0].parameters(), "frozen_steps": 5}
        return [Phase([{"params": self.model[1].parameters()}, backbone])]


def test_a_pretrained_part_is_in_eval_mode_until_it_thaws():
    assert_resumes_exactly(task=ThawsLater, model=pretrained)
    assert weights("broken")["0.1.num_batches_tracked"] == 3
    assert "28 parameters start to train after step 5" in Path("whole/log.txt").read_text()


class ThawsByHand(Regress):
    def __init__(self, model):
        super().__init__(model)
        model[0].requires_grad_(False)

    def after_step(self):
        self.model[0].requires_grad_(bool(self.steps_done >= 5))


def test_a_thaw_by_hand_is_named_and_the_mended_task_resumes(monkeypatch):
    settings = {"task": ThawsByHand, "model": pretrained}
    with pytest.raises(RunFailed, match=r"(?s)thawed by step 5.*model\.0\.0\.weight.*frozen_steps"):
        train("optimizer=adamw", **settings)

    def phases(self):  # the new group comes first, so the optimizer numbers its weights anew
        return [Phase(ThawsLater.phases(self)[0].parameters[::-1])]

    monkeypatch.setattr(ThawsByHand, "phases", phases)
    monkeypatch.delattr(ThawsByHand, "after_step")
    train("optimizer=adamw", **settings)
    train("optimizer=adamw", **settings, folder="whole")
    assert_same_run("run", "whole")


class AddsAGroup(Regress):
    def phases(self):
        return [Phase(self.model[0].parameters(), self.make)]

    def make(self, groups):
        self.optimizer = torch.optim.SGD(groups)
        return self.optimizer

    def after_step(self):
        self.optimizer.add_param_group({"params": self.model[2].parameters()})


class TrainsAStranger(Regress):
    def phases(self):
        return [Phase([*self.parameters(), torch.ones(1, requires_grad=True)])]


class Attacks(Regress):
    def loss(self, batch):
        if self.training:
            super().loss(batch).total.backward()
        return super().loss(batch)


class ClearsGradients(Regress):
    def loss(self, batch):
        self.zero_grad()
        return super().loss(batch)


class Detaches(Regress):
    def loss(self, batch):
        return super().loss(batch).detach()


@pytest.mark.parametrize(
    ("task", "said"),
    [
        (AddsAGroup, "added parameters to an optimizer in step 1"),
        (TrainsAStranger, "no parameters of the task"),
        (Detaches, "The loss has no gradient"),
        (Attacks, "calls backward"),
        (ClearsGradients, "calls backward"),
    ],
)
def test_weights_that_would_be_lost_or_ignored_are_named(task, said):
    with pytest.raises((Refused, RunFailed), match=said):
        train("trainer.accumulate=2", task=task)


def with_old_gradients():
    model = curve.mlp()
    model(torch.ones(4)).backward()
    model[0].requires_grad_(False)
    return model


def test_a_gradient_from_before_the_run_is_no_thaw():
    assert train(model=with_old_gradients).status == "finished"


class FreezesAndFindsNoLabels(Regress):
    def loss(self, batch):
        if self.training and self.steps_done >= 2:
            self.model[0].requires_grad_(False)
            return Mean(0, 0)
        return super().loss(batch)


def test_a_step_without_labels_leaves_frozen_weights_alone():
    train("trainer.max_steps=2", folder="before")
    train(task=FreezesAndFindsNoLabels)
    assert torch.equal(weights("run")["0.weight"], weights("before")["0.weight"])
    assert not torch.equal(weights("run")["2.weight"], weights("before")["2.weight"])


class FreezesByHand(Regress):
    def after_step(self):
        if self.steps_done == 2:
            self.model[0][0].requires_grad_(False)
            self.model[0][1].eval()


def test_what_a_task_freezes_by_hand_stays_frozen_after_a_resume():
    assert_resumes_exactly(task=FreezesByHand, model=pretrained)
    train("trainer.max_steps=2", task=FreezesByHand, model=pretrained)
    for name in ("0.0.weight", "0.1.running_mean"):
        assert torch.equal(weights("broken")[name], weights("run")[name])


class Toggles(Regress):
    """As in many GANs, the first phase's weights are frozen outside it. The second starts late."""

    def phases(self):
        late = [{"params": self.model[4].parameters(), "frozen_steps": 3}]
        return [
            Phase(self.model[0].parameters(), loss=self.first, name="first"),
            Phase(late, name="second"),
        ]

    def first(self, batch):
        self.model[0].requires_grad_(True)
        return self.loss(batch)

    def after_step(self):
        self.model[0].requires_grad_(False)


def test_a_phase_may_start_late_and_may_freeze_anothers_weights():
    assert_resumes_exactly(task=Toggles)
    lines = train(task=Toggles).history
    assert [line["step"] for line in lines if "train/second/loss" in line] == [4, 5, 6, 7, 8]
    assert all("train/first/loss" in line for line in lines)
