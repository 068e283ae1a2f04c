"""Other people's optimizers and schedulers. tests/conformance has their results."""

from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim import SGD, lr_scheduler

from instep import Phase, Refused, RunFailed, evaluate, load_run
from instep.engine.schedules import WarmupStableDecay
from tests.conformance import table
from tests.curve import Regress, assert_resumes_exactly, train, weights
from tests.helpers import assert_same_bits, checkpoint

pytestmark = [pytest.mark.thorough, pytest.mark.slow]


class Fading(torch.optim.Optimizer):
    """`share` is a setting, and the optimizer also changes it."""

    def __init__(self, parameters, lr=0.1, share=1.0, floor=0.0):
        super().__init__(parameters, {"lr": lr, "share": share, "floor": floor, "count": 0})

    def step(self, closure=None):
        for group in self.param_groups:
            group["share"] = max(group["share"] / 2, group["floor"])
            group["count"] += 1


@pytest.mark.parametrize(
    ("change", "share"), [("lr=0.5", 2**-8), ("floor=0.01", 0.01), ("share=64.0", 4)]
)
def test_a_resume_keeps_running_values_and_applies_changed_settings(change, share):
    train("trainer.max_steps=4", optimizer=Fading)
    run = train(f"+optimizer.{change}", optimizer=Fading)
    (running,) = checkpoint("run")["phases"][0]["running"].values()
    assert running == {"share": share, "count": 8}
    assert run.history[-1]["train/lr"] == (0.5 if change == "lr=0.5" else 0.1)


def test_a_schedule_free_runs_checkpoint_scores_what_its_validation_did():
    run = train(optimizer=table.schedule_free)
    assert evaluate(run, ["split=val"]).metrics["val/loss"] == run.metrics["val/loss"]
    saved = checkpoint("run")
    assert not torch.equal(saved["model"]["0.weight"], saved["training_weights"]["model.0.weight"])


class Opaque:
    pass


class KeepsAnObject(SGD):
    def step(self, closure=None):
        self.state[self.param_groups[0]["params"][0]]["helper"] = Opaque()


def test_an_optimizer_that_cannot_be_saved_is_refused_at_the_start():
    with pytest.raises(Refused, match=r"0\.helper is a Opaque"):
        train("trainer.max_steps=100000", "trainer.val_every=100000", optimizer=KeepsAnObject)
    assert not Path("run").exists()


def test_sparse_gradients_cannot_be_clipped():
    with pytest.raises(Refused, match="cannot clip sparse"):
        train("trainer.clip_norm=1", model=table.Lookup)


# ---- Several optimizers on one backward pass

PASSES = []


def with_embedding(head):
    return nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 8), nn.Linear(8, 4), *head)


# ---- Schedulers


def halve(step):
    return 0.5**step


def section(name, **arguments):
    listed = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"{{_target_:torch.optim.lr_scheduler.{name}{listed}}}"


WARM, FADE = section("LinearLR", total_iters=3), section("ExponentialLR", gamma=0.9)


def warm_and_fade(optimizer):
    return [
        lr_scheduler.LinearLR(optimizer, total_iters=3),
        lr_scheduler.ExponentialLR(optimizer, gamma=0.9),
    ]


SCHEDULERS = {
    "StepLR": ({"step_size": 3}, {}),
    "MultiStepLR": ({"milestones": [2, 6]}, {}),
    "PolynomialLR": ({"total_iters": 7, "power": 2}, {}),
    "CosineAnnealingWarmRestarts": ({"T_0": 3}, {}),
    "CyclicLR": ({"base_lr": 0.01, "max_lr": 0.05, "step_size_up": 3}, {}),
    "LambdaLR": (
        {"lr_lambda": f"{{_target_:{__name__}.halve,_partial_:true}}"},
        {"lr_lambda": lambda _: halve},
    ),
    "SequentialLR": (
        {"schedulers": f"[{WARM},{FADE}]", "milestones": [5]},
        {"schedulers": warm_and_fade},
    ),
    "ChainedScheduler": ({"schedulers": f"[{WARM},{FADE}]"}, {"schedulers": warm_and_fade}),
}


def using(name, **arguments):
    target = f"schedule._target_=torch.optim.lr_scheduler.{name}"
    return ["schedule=torch", target, *(f"+schedule.{k}={v}" for k, v in arguments.items())]


def rates_of(make, step=lambda scheduler, _: scheduler.step()):
    optimizer = SGD([nn.Parameter(torch.ones(1))], lr=0.05, momentum=0.9)
    scheduler, rates = make(optimizer), []
    for number in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        step(scheduler, number)
    return rates


def logged_rates(folder):
    return [line["train/lr"] for line in load_run(folder).history]


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_gives_torchs_own_rates_across_a_resume(name, capsys):
    arguments, objects = SCHEDULERS[name]
    assert_resumes_exactly(*using(name, **arguments))

    def make(optimizer):
        given = arguments | {key: make(optimizer) for key, make in objects.items()}
        return getattr(lr_scheduler, name)(optimizer=optimizer, **given)

    assert logged_rates("broken") == rates_of(make) != [0.05] * 8
    assert f"{name} is stepped after each optimizer step" in capsys.readouterr().out


class Slowed(Regress):
    def phases(self):
        return [Phase([{"params": self.parameters(), "lr_scale": 0.25}])]


def test_lr_scale_counts_under_a_scheduler_that_sets_its_own_rate():
    train(*using("OneCycleLR", max_lr=0.1), task=Slowed)
    expected = rates_of(partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=8))
    assert logged_rates("run") == [rate / 4 for rate in expected]


def test_a_scheduler_gets_the_runs_length():
    train(*using("CosineAnnealingLR"))
    assert logged_rates("run") == rates_of(partial(lr_scheduler.CosineAnnealingLR, T_max=8))


def test_a_plateau_scheduler_follows_the_validations():
    arguments = {"patience": 0, "threshold": 0.9, "factor": 0.5}
    assert_resumes_exactly(*using("ReduceLROnPlateau", **arguments), "trainer.val_every=2")
    lines = load_run("broken").history

    def step(scheduler, number):
        return scheduler.step(lines[number]["val/loss"]) if number % 2 else None

    expected = rates_of(partial(lr_scheduler.ReduceLROnPlateau, **arguments), step)
    assert logged_rates("broken") == expected and expected[-1] == 0.0125


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (using("OneCycleLR", max_lr=0.1, total_steps=5), "ends after 5 steps, and the run has 8"),
        (using("StepLR", step_sise=2), "Did you mean schedule.step_size"),
        (using("StepLR"), "missing a required argument: 'step_size'"),
        (using("ReduceLROnPlateau", monitor="val/los"), "Did you mean val/loss"),
        (using("ReduceLROnPlateau", mode="max"), "Say of what"),
        (["schedule=cosine", using("StepLR")[1]], "start from schedule=torch"),
        (["schedule=wsd", "schedule.decay_fraction=0"], "above 0 to 1"),
    ],
)
def test_a_scheduler_that_cannot_work_is_refused(overrides, said):
    with pytest.raises(Refused, match=said):
        train(*overrides)


def test_wsd_warms_up_stays_and_falls():
    schedule = WarmupStableDecay(warmup_steps=2, decay_fraction=0.5, final=0.2)
    factors = [schedule.factor(step, 10) for step in range(10)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4])


class HoldsItsOptimizer(Regress):
    def phases(self):
        return [Phase(self.parameters(), self.make)]

    def make(self, groups):
        self.optimizer = SGD(groups, lr=0.05)
        return self.optimizer


class StepsAScheduler(HoldsItsOptimizer):
    def after_step(self):
        self.scheduler = lr_scheduler.StepLR(self.optimizer, 1000)


class StepsAnotherOptimizersScheduler(Regress):
    def __init__(self, model):
        super().__init__(model)
        self.scheduler = lr_scheduler.StepLR(SGD(model.parameters()), 1000)


@pytest.mark.parametrize("task", [StepsAScheduler, StepsAnotherOptimizersScheduler])
def test_a_scheduler_that_the_task_steps_is_refused_with_the_way_to_use_it(task):
    with pytest.raises(Refused, match=r"schedule\._target_"):
        train(task=task)


class SetsTheRate(HoldsItsOptimizer):
    def after_step(self):
        if self.steps_done == 2:
            self.optimizer.param_groups[0]["lr"] = 0.0


def test_a_rate_that_is_set_by_hand_holds_across_a_resume_or_is_named():
    train("trainer.max_steps=2", task=SetsTheRate, folder="two")
    assert_resumes_exactly(task=SetsTheRate)
    assert_same_bits(weights("broken"), weights("two"))
    with pytest.raises(RunFailed, match="by step 2, and the schedule would overwrite that"):
        train("schedule=cosine", task=SetsTheRate)


def in_half():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1)).half()


def test_weights_in_fp16_train_with_a_fused_optimizer():
    run = train("optimizer=adamw", "trainer.precision=fp16", model=in_half)
    assert run.status == "finished" and run.model[0].weight.dtype == torch.float16
