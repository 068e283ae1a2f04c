"""No rank's work is dropped in silence, and no noise moves the ranks apart."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from instep import Mean, gather
from tests import curve, kit
from tests.curve import Regress, train, weights
from tests.helpers import CONF, TRAIN, assert_same_run, checkpoint, read_notes, summary

pytestmark = [pytest.mark.thorough, pytest.mark.slow]


class Reports(Regress):
    def loss(self, batch):
        if self.training:
            state = [tensor.sum().item() for tensor in self.state_dict().values()]
            kit.note("state", step=int(self.steps_done), state=state)
        return super().loss(batch)


class JittersOnce(Reports):
    def after_step(self):
        if self.steps_done == 5:
            self.model[0].weight.add_(torch.randn(6, 4) / 100)


class LateNoise(torch.optim.SGD):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            self.state[weight]["steps"] = steps = self.state[weight].get("steps", 0) + 1
            weight.data += 0.05 * torch.randn_like(weight) * (steps > 3)


def with_a_noisy_hook(parameters):
    def add_noise(optimizer, *_):
        for weight in optimizer.param_groups[0]["params"]:
            weight.grad += torch.randn_like(weight)

    optimizer = torch.optim.SGD(parameters, lr=0.05)
    optimizer.register_step_pre_hook(add_noise)
    return optimizer


class NoisyGradients(Reports):
    def __init__(self, model):
        super().__init__(model)
        model[0].weight.register_hook(self.noisy)
        model[2].weight.register_post_accumulate_grad_hook(self.add_noise)

    def noisy(self, gradient):
        return gradient + torch.randn_like(gradient) * (self.steps_done > 4)

    def add_noise(self, weight):
        weight.grad.copy_(self.noisy(weight.grad))


class DriftsWithItsBatch(Reports):
    def loss(self, batch):
        mean = super().loss(batch)
        if self.training and self.steps_done >= 4:
            self.model[4].bias.data += batch[1].mean() / 100
        return mean


class StartsFromItsBatch(Reports):
    def loss(self, batch):
        mean = super().loss(batch)
        if self.training and self.steps_done == 0:
            self.model[4].bias.data.copy_(batch[1].mean())
        return mean


class KeepsABank(Reports):
    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("bank", torch.empty(0, 4))
        self.register_buffer("threshold", torch.zeros(()))

    def joined(self, inputs):
        return inputs  # the ranks' shares differ in size

    def loss(self, batch):
        mean = super().loss(batch)
        if self.training:
            self.bank = torch.cat([self.bank, self.joined(batch[0])])
        return Mean(mean.total * (1 + self.bank.mean().abs()), mean.count)

    def score(self, rows):
        self.threshold += 1
        return {}


class GathersItsBank(KeepsABank):
    def joined(self, inputs):
        return gather(inputs)


class MarksItsSamples(Regress):
    """Each rank sets as many elements, so their sums are equal."""

    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("bank", torch.zeros(10_000))

    def loss(self, batch):
        if self.training and self.steps_done == 4:
            self.bank[5000 + kit.rank()] = 1
        return super().loss(batch)


class RoundsDifferently(Regress):
    def after_step(self):
        self.model[0].weight.mul_(1 + kit.rank() * 2**-23)


class FollowsWithATeacher(Regress):
    """The teacher reads statistics that the model has taken from each rank's own samples."""

    def __init__(self, model):
        super().__init__(model)
        self.norm = nn.BatchNorm1d(4)
        self.teacher = copy.deepcopy(self.norm).requires_grad_(False).eval()

    def loss(self, batch):
        return super().loss((self.norm(batch[0]) + self.teacher(batch[0]), batch[1]))

    def after_step(self):
        self.teacher.running_mean.lerp_(self.norm.running_mean, 0.5)


class Averaged(Regress):
    def loss(self, batch):
        return Mean.of(F.mse_loss(self.model(batch[0]), batch[1]))


class WithGaps(curve.Curve):
    def __getitem__(self, index):
        return None if index % 4 == 0 else super().__getitem__(index)


def overrides(*extra, **parts):
    # Only the first validation is a best one, so no save follows the later ones.
    return curve.overrides("trainer.val_every=2", "checkpoint.monitor=val/samples", *extra, **parts)


ACCEPTED = "trainer.rank_zero_buffers=true"
EQUAL = {
    "after_step": overrides(task=JittersOnce),
    "optimizer": overrides(task=Reports, optimizer=LateNoise),
    "optimizer_hook": overrides(task=Reports, optimizer=with_a_noisy_hook),
    "gradient_hooks": overrides(task=NoisyGradients),
    "gathered_bank": overrides(task=GathersItsBank),
    "drift": overrides(ACCEPTED, task=DriftsWithItsBatch),
    "first_batch": overrides(ACCEPTED, task=StartsFromItsBatch),
    "bank": overrides(ACCEPTED, task=KeepsABank),
}


@pytest.fixture
def runs(on_ranks):
    calls = {
        "rounding": overrides(task=RoundsDifferently),
        "averaged": overrides("trainer.accumulate=2", task=Averaged, data=WithGaps),
        "teacher": overrides(task=FollowsWithATeacher),
        "teacher-saving": overrides("checkpoint.every=1", task=FollowsWithATeacher),
    }
    for name, whole in EQUAL.items():
        half = [*whole, f"run_dir={name}-resumed", "trainer.max_steps=4"]
        calls |= {name: whole, f"{name}-half": half, f"{name}-resumed": whole}
    calls["marks"] = overrides("trainer.log_every=3", "trainer.val_every=8", task=MarksItsSamples)
    return on_ranks("replicas", 3, calls)  # a failure ends the ranks' work, so it comes last


@pytest.mark.parametrize("name", EQUAL)
def test_the_ranks_stay_equal_and_resume_exactly(runs, name):
    notes = read_notes(runs / f"{name}-notes", "state")
    assert len(notes) == 24 and len({str((n["step"], n["state"])) for n in notes}) == 8
    assert_same_run(runs / f"{name}-resumed", runs / name)


@pytest.mark.parametrize("name", ["optimizer", "optimizer_hook", "gathered_bank"])
def test_the_result_is_that_of_one_process(runs, name):
    train(*EQUAL[name][1:])
    torch.testing.assert_close(weights(runs / name), weights("run"), rtol=0, atol=1e-5)


def test_a_gathered_bank_has_every_sample_and_an_accepted_one_those_of_rank_0(runs):
    sizes = [len(checkpoint(runs / name)["task"]["bank"]) for name in ("gathered_bank", "bank")]
    assert sizes == [80, 24]


def test_a_buffer_that_differs_ends_the_run_at_the_next_logged_line(runs):
    error = curve.error_of(runs, "marks")
    assert "By step 6, the ranks" in error and "task.bank" in error and "gather()" in error
    assert summary(runs / "marks")["status"] == "failed"


def test_a_weight_that_comes_to_differ_late_is_named(start):
    words = [*TRAIN, "--config-dir", CONF, *overrides(task=DriftsWithItsBatch), "trainer.gpus=2"]
    assert "task.model.4.bias" in start(*words).ends(1).output


def test_ranks_that_only_round_differently_go_on(runs):
    assert curve.error_of(runs, "rounding") is None


def test_a_save_does_not_change_what_a_teacher_reads(runs):
    assert curve.error_of(runs, "teacher") is None
    assert_same_run(runs / "teacher-saving", runs / "teacher")


def test_an_averaged_loss_counts_once_for_each_sample_that_is_there(runs):
    run = train(*overrides(data=WithGaps)[1:])
    torch.testing.assert_close(weights(runs / "averaged"), weights("run"), rtol=0, atol=1e-6)
    assert summary(runs / "averaged")["metrics"] == pytest.approx(run.metrics, rel=1e-5)


class DriftsInChannelsLast(kit.Scripted):
    def __init__(self, model):
        super().__init__(model)
        self.filters = nn.Parameter(
            torch.ones(4, 1, 3, 3).to(memory_format=torch.channels_last), False
        )

    def after_step(self):
        self.filters.add_(kit.rank())


def test_a_weight_in_another_memory_format_is_named_too(tiny):
    done = tiny("trainer.gpus=2", f"task._target_={__name__}.DriftsInChannelsLast").ends(1)
    assert "task.filters" in done.output
