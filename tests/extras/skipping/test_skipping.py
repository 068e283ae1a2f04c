"""trainer.skip_nonfinite."""

import copy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from instep import Mean, Phase, RunFailed, Sum
from instep.engine import optimizers
from tests import curve, kit
from tests.conformance import table
from tests.curve import Regress, train
from tests.engine import test_attributes
from tests.helpers import assert_same_bits, assert_same_run, checkpoint, usable

pytestmark = pytest.mark.slow


def with_batchnorm():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))


class Poisoned(Regress):
    """On the last rank, these steps go wrong. It keeps every kind of state that a step changes."""

    def __init__(self, model, steps=(), how="input"):
        super().__init__(model)
        self.steps, self.how = list(steps), how
        self.average = copy.deepcopy(model).requires_grad_(False)
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("grown", torch.zeros(0))

    def is_due(self):
        last = not torch.distributed.is_initialized() or kit.rank() == 2
        return self.training and last and int(self.steps_done) + 1 in self.steps

    def loss(self, batch):
        due = self.is_due()
        outputs = self.model(batch[0] * (torch.nan if due and self.how == "input" else 1))
        if due and self.how == "gradient":
            outputs.register_hook(lambda gradient: gradient * torch.inf)
        if self.training:
            self.replaced = self.replaced + batch[0].mean()
            self.grown = torch.cat([self.grown, torch.ones(1)])
        offset = torch.inf if due and self.how == "loss" else 0  # its gradient is finite
        return {"loss": Mean.of((outputs - batch[1]).square() + offset), "seen": Sum(len(outputs))}

    def after_step(self):
        for average, latest in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(latest, 0.5)


class WithExtraState(Poisoned):
    mean = 0.0

    def loss(self, batch):
        metrics = super().loss(batch)
        self.mean += metrics["loss"].total.item() if self.training else 0
        return metrics

    def get_extra_state(self):
        return self.mean

    def set_extra_state(self, state):
        self.mean = state


class WithAttributes(Poisoned):
    def __init__(self, model, **options):
        super().__init__(model, **options)
        self.calls, self.history, self.dice = 0, {"means": []}, np.random.default_rng(0)
        self.total = SimpleNamespace(on_device=torch.zeros(()), array=np.zeros(2))

    def loss(self, batch):
        if self.training:
            self.calls += 1
            self.history["means"].append(self.dice.random())
            self.total.on_device += batch[0].mean()
            self.total.array += 1
        return super().loss(batch)


class TwoPhases(Poisoned):
    """The first phase has already stepped when the second goes wrong."""

    def phases(self):
        first = Phase(self.model[0].parameters(), loss=partial(Regress.loss, self), name="first")
        return [first, Phase(self.model[1:].parameters(), name="second")]


def poisoned(*extra, steps=(), task=Poisoned, **parts):
    settings = [
        "trainer.skip_nonfinite=2",
        "trainer.rank_zero_buffers=true",
        f"+task.steps={list(steps)}",
        *extra,
    ]
    return curve.overrides(*settings, task=task, model=with_batchnorm, **parts)


def train_poisoned(folder, *extra, **options):
    return train(*poisoned(*extra, **options)[1:], folder=folder)


def learnt(folder):
    saved = checkpoint(folder)
    return [saved["model"], saved["task"], saved["phases"], saved.get("attributes")]


WAYS = {
    "fused AdamW": (["optimizer=adamw", "trainer.clip_norm=1"], {}),
    "fused SGD, a bad gradient": (["+task.how=gradient"], {}),
    "a bad loss alone": (["+task.how=loss", "trainer.accumulate=2"], {}),
    "fp16": (["trainer.precision=fp16", "trainer.clip_norm=1"], {}),
    "extra state": ([], {"task": WithExtraState}),
    "attributes": ([], {"task": WithAttributes}),
    "Muon": (usable("optimizer=muon"), {}),
    "Prodigy": ([], {"optimizer": table.prodigy}),
    "two fused phases": (["optimizer=adamw"], {"task": TwoPhases}),
    "two phases of Prodigy": ([], {"task": TwoPhases, "optimizer": table.prodigy}),
}


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
@pytest.mark.parametrize("way", WAYS)
def test_a_skipped_step_changes_nothing_but_the_step(way, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(optimizers, "can_have_graph", lambda device: as_on_a_gpu)
    extra, options = WAYS[way]
    train_poisoned("before", *extra, "trainer.max_steps=2", **options)
    run = train_poisoned("after", *extra, "trainer.max_steps=3", steps=[3], **options)
    assert_same_bits(learnt("after"), learnt("before"))
    assert run.summary["step"] == 3 and run.summary["skipped"] == {"steps": [3], "samples": []}
    assert not [name for name in run.history[-1] if name.startswith("train/") and "loss" in name]


@pytest.mark.parametrize("way", ["fused AdamW", "two fused phases", "two phases of Prodigy"])
def test_a_skipped_first_step_leaves_the_initial_weights_and_no_nan(way):
    extra, options = WAYS[way]
    train_poisoned("run", *extra, "trainer.max_steps=1", steps=[1], **options)
    saved = checkpoint("run")
    assert_same_bits(saved["model"], {k: saved["task"][f"average.{k}"] for k in saved["model"]})
    for state in (each for phase in saved["phases"] for each in phase["optimizer"].values()):
        assert all(not value.any() for value in state.values())


def test_without_a_bad_step_the_key_changes_no_bit():
    train_poisoned("on", "optimizer=adamw")
    train_poisoned("off", "optimizer=adamw", "trainer.skip_nonfinite=0")
    assert_same_run("on", "off")


def test_the_schedule_moves_on_and_the_count_survives_a_resume():
    settings = ["schedule=linear", "checkpoint.every=1"]
    with pytest.raises(
        RunFailed, match=r"step 7\. That makes 3, and trainer.skip_nonfinite allows 2"
    ):
        train_poisoned("run", *settings, steps=[2, 3, 7])
    with pytest.raises(RunFailed, match="That makes 3"):
        train_poisoned("run", *settings, steps=[2, 3, 7])
    run = train_poisoned("run", *settings, "trainer.skip_nonfinite=3", steps=[2, 3, 7])
    assert run.summary["skipped"]["steps"] == [2, 3, 7]
    assert [line["train/lr"] for line in run.history] == [0.05 * (1 - n / 8) for n in range(8)]
    assert "not finite at step 3, so it was skipped" in Path("run/log.txt").read_text()


@pytest.fixture
def runs(on_ranks):
    calls = {
        how: poisoned("trainer.max_steps=3", f"+task.how={how}", steps=[3])
        for how in ("input", "loss", "gradient")
    }
    return on_ranks("skipping", 3, calls | {"before": poisoned("trainer.max_steps=2")})


@pytest.mark.thorough
@pytest.mark.parametrize("how", ["input", "loss", "gradient"])
def test_all_ranks_skip_a_step_that_is_bad_on_one(runs, how):
    assert curve.error_of(runs, how) is None
    assert_same_bits(learnt(runs / how), learnt(runs / "before"))
    assert (runs / how / "log.txt").read_text().count("step 3, so it was skipped") == 1


@pytest.mark.slow
def test_files_locks_and_tables_in_a_task_do_no_harm(capsys):
    test_attributes.test_files_locks_activations_and_tables_neither_fail_a_run_nor_bloat_it(
        capsys, ["trainer.skip_nonfinite=1"]
    )
