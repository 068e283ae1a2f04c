"""The core on a GPU: a real one, or the made-up one of tests/spare."""

import os
from pathlib import Path

import pytest
import torch

from instep import Mean, Task, evaluate, fit, load_config, load_run
from instep.loading.moving import on_device
from instep.utils import devices
from tests import ROOT, cookbook, curve
from tests.conformance import test_conformance as conformance
from tests.conformance.plain_loop import plain_loop
from tests.helpers import (
    CONF,
    GPU,
    ON_GPU,
    assert_same_run,
    can_use,
    experiments,
    largest_gap,
    narrow_if_made_up,
    scores_on,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
like_a_laptop = os.environ.get("SPARE_DEVICE") == "laptop"
not_on_a_laptop = pytest.mark.skipif(like_a_laptop, reason="it has no float64 and no collectives")

BASE = ["trainer.max_steps=6", "trainer.val_every=3", "trainer.deterministic=true", "logger=none"]
BASE += ["data.batch_size=16", "trainer.eval_samples=40"]
EXACT = [*ON_GPU, "trainer.precision=fp32", "trainer.deterministic=true"]
SHIPPED = {
    "augmentation and EMA": ["data.augment=true", "task.ema=0.9", "trainer.clip_norm=1"],
    "a callback": ["model=mlp", "callbacks=histograms", "callbacks.histograms.every=2"],
    "loader workers": ["experiment=tiny", "data.num_workers=1"],
    "accumulation": ["model=mlp", "optimizer=sgd", "trainer.accumulate=3"],
    "skipping": ["trainer.skip_nonfinite=1", "task.ema=0.9"],
    "slices": ["trainer.slices=2"],
    "Muon": ["model=mlp", "optimizer=muon"],
    "fp16": [] if like_a_laptop else ["model=mlp", "trainer.precision=fp16"],
}
EXAMPLES = {
    "gan": [],
    "retrieval": [],
    "shakespeare": [f"data.root={ROOT / 'README.md'}", "model.dropout=0.1", "task.sample_length=3"],
}
SHIPPED = {k: v for k, v in (SHIPPED | experiments(EXAMPLES)).items() if can_use(v)}


def train(folder, *overrides):
    config = load_config([*BASE, *ON_GPU, f"run_dir={folder}", *overrides], CONF)
    return fit(narrow_if_made_up(config))


@pytest.mark.skipif(GPU != "spare", reason="it is about the made-up device")
def test_the_made_up_device_refuses_what_a_gpu_does():
    there = torch.ones(2, device=GPU)
    assert (there + torch.tensor(1)).tolist() == [2, 2]
    with pytest.raises(RuntimeError, match="same device"):
        there + torch.ones(2)
    with pytest.raises(TypeError, match="numpy"):
        there.numpy()
    state = torch.get_rng_state()
    assert not torch.rand(2, device=GPU).equal(torch.rand(2, device=GPU))
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", SHIPPED)
def test_what_is_shipped_resumes_exactly_and_is_evaluated_here_and_on_the_cpu(name):
    run = train("whole", *SHIPPED[name])
    assert f"({devices.name(torch.device(GPU))})" in Path("whole/log.txt").read_text()
    assert train("broken", *SHIPPED[name], "trainer.max_time=0.001s").status == "interrupted"
    train("broken", *SHIPPED[name])
    assert_same_run("broken", "whole")
    split, few = "test" if "test/loss" in run.metrics else "val", "trainer.eval_samples=40"
    assert evaluate(run, [*ON_GPU, few]).metrics == scores_on(split, run.metrics)
    on_cpu = evaluate(run, ["trainer.device=cpu", "trainer.precision=fp32", few]).metrics
    assert on_cpu[f"{split}/loss"] == pytest.approx(run.metrics[f"{split}/loss"], rel=0.05)


def test_a_run_moves_between_the_gpu_and_the_cpu():
    adam = {"optimizer": torch.optim.AdamW}
    curve.train("trainer.max_steps=9", folder="cpu", **adam)
    for steps, place in ((3, EXACT), (6, []), (9, EXACT)):
        curve.train(f"trainer.max_steps={steps}", *place, **adam)
    assert largest_gap(curve.weights("run"), curve.weights("cpu")) < 1e-5


class WantsDoubles(Task):
    def loss(self, batch):
        assert batch[1].dtype == (torch.float32 if like_a_laptop else torch.float64)
        return Mean.of((self.model(batch[0]).squeeze(1) - batch[1]).square())


class PythonFloats(curve.Curve):
    def __getitem__(self, index):
        return self.inputs[index], self.targets[index].item()


def test_a_batch_of_float64_keeps_that_where_the_device_has_it():
    assert curve.train(*EXACT, task=WantsDoubles, data=PythonFloats).status == "finished"


class MovesItself:
    def to(self, device, non_blocking=False):
        self.waited = not non_blocking


def test_an_object_moves_without_waiting_only_where_that_is_safe():
    (moved,) = on_device(iter([MovesItself()]), torch.device(GPU, 0))
    assert moved.waited == like_a_laptop


@not_on_a_laptop
@pytest.mark.parametrize("name", conformance.CASES)
def test_ordinary_pytorch_gives_a_plain_loops_result(name):
    if GPU == "spare" and ("sparse" in name or name == "packed_sequence"):
        pytest.skip("the made-up device has no sparse tensors and no recurrent layers")
    fit(load_config([*conformance.calls([name])[name], *EXACT, "run_dir=run"], CONF))
    expected, losses = plain_loop(name)
    saved = {k: v for k, v in curve.weights("run").items() if torch.is_tensor(v)}
    torch.testing.assert_close(saved, expected, rtol=1e-2, atol=1e-3)
    ours = [line["val/loss"] for line in load_run("run").history if "val/loss" in line]
    assert ours == pytest.approx(losses, rel=1e-2)


@pytest.mark.parametrize("name", cookbook.METHODS)
def test_a_new_method_gives_a_plain_loops_weights(name):
    listed, step = cookbook.METHODS[name]
    cookbook.run([*listed, *EXACT, "trainer.accumulate=2"])
    cookbook.assert_as_plain("run", cookbook.plain_loop(step), 1e-3)


@not_on_a_laptop
@pytest.mark.parametrize("name", ["sam", "sharp_contrast"])
def test_in_fp16_it_gives_about_the_same(name):
    listed, step = cookbook.METHODS[name]
    cookbook.run([*listed, *EXACT, "trainer.precision=fp16"])
    cookbook.assert_as_plain("run", cookbook.plain_loop(step), 2e-2)


@not_on_a_laptop
@pytest.mark.xdist_group("two ranks")
@pytest.mark.parametrize("name", cookbook.METHODS)
def test_so_it_does_on_two_ranks(on_ranks, name):
    calls = {each: [*listed, *EXACT] for each, (listed, _) in cookbook.METHODS.items()}
    runs = on_ranks("methods-on-gpu", 2, calls, sharing_a_gpu=True)
    assert curve.error_of(runs, name) is None
    cookbook.assert_as_plain(runs / name, cookbook.plain_loop(cookbook.METHODS[name][1]), 1e-3)


def test_sam_repeats_the_gpus_dropout_and_resumes_exactly():
    cookbook.assert_resumes_exactly(cookbook.settings("SAM", "+model.dropout=0.3", *EXACT))
