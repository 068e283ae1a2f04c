"""A step that runs out of memory is done again, and ends as if it had been cut so at once."""

import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn

from instep import Refused, RunFailed, load_run
from tests import cookbook, curve, kit
from tests.helpers import GPU, ON_GPU, assert_same_bits, assert_same_run, fit_tiny, needs

AUTO = "trainer.accumulate=auto"
SAMPLE_BYTES = 2**27


def fits(size, step):
    """As the fault says: from its step on, its rank has room for so many samples."""
    fault = json.loads(os.environ.get("FAULT", "{}"))
    is_tight = fault.get("rank", kit.rank()) == kit.rank() and step >= fault.get("step", 0)
    return not is_tight or size <= fault.get("room", size)


def run_out(*_):
    raise torch.OutOfMemoryError("CUDA out of memory.")


class Tight(kit.Scripted):
    """It runs out once it has drawn its dropout, and has changed a buffer and an attribute."""

    def __init__(self, model, in_backward=False):
        super().__init__(model)
        self.in_backward, self.seen = in_backward, 0

    def loss(self, batch):
        size = len(batch[0])
        self.seen += size
        loss = super().loss(batch)
        if not fits(size, int(self.steps_done) + 1):
            if not self.in_backward:
                run_out()
            # By then, the later layers have their gradients.
            handle = self.model[0].weight.register_hook(lambda _: (handle.remove(), run_out()))
        return loss * (1 + self.seen / 1000)


def tight(*extra):
    return [f"task._target_={curve.path(Tight)}", "trainer.max_steps=12", *extra]


def weights_and_losses(folder):
    history = load_run(folder).history
    return curve.weights(folder), [line["train/loss"] for line in history]


@pytest.mark.parametrize("in_backward", [False, True])
def test_it_gives_the_bits_of_the_number_that_it_finds(inject, in_backward):
    fit_tiny("fixed", *tight("trainer.accumulate=4"))
    inject(room=5)
    run = fit_tiny("auto", *tight(AUTO, f"+task.in_backward={in_backward}"))
    assert_same_bits(weights_and_losses("auto"), weights_and_losses("fixed"))
    assert {line["train/accumulate"] for line in run.history} == {4}
    assert "Step 1 ran out of memory" in Path("auto/log.txt").read_text()


def test_a_batch_that_fits_is_left_whole():
    fit_tiny("auto", *tight(AUTO)), fit_tiny("fixed", *tight())
    assert_same_bits(weights_and_losses("auto"), weights_and_losses("fixed"))


@pytest.mark.slow
def test_a_resume_keeps_the_choice_though_the_batch_would_fit_again(inject):
    settings = tight(AUTO, "schedule=constant", "data.num_workers=1", "trainer.val_every=4")
    inject(room=8, step=6)
    fit_tiny("whole", *settings)
    fit_tiny("broken", *settings, "trainer.max_steps=8")
    inject()
    run = fit_tiny("broken", *settings)
    assert_same_run("broken", "whole")
    assert [line["train/accumulate"] for line in run.history] == [1, 1.75, 2]


def test_if_one_sample_does_not_fit_the_run_fails_and_says_so(inject):
    inject(room=0)
    with pytest.raises(RunFailed, match="even in 16 pieces"):
        fit_tiny("run", *tight(AUTO, "model.plain=true"))


def test_another_error_is_not_taken_for_a_lack_of_memory(inject):
    inject(what="raise", step=2)
    with pytest.raises(RunFailed, match="the task's own mistake"):
        fit_tiny("run", AUTO)


@needs("fsdp")
def test_it_is_refused_where_a_rank_could_not_tell_the_others():
    with pytest.raises(Refused, match="cannot tell the others"):
        fit_tiny("run", AUTO, "trainer.strategy=fsdp")


def test_a_stream_is_refused():
    stream = ["data.train._target_=tests.kit.Stream", "~data.train.noisy"]
    with pytest.raises(Refused, match="cannot go back"):
        fit_tiny("run", AUTO, *stream, "data.sharded=false")


def test_every_piece_keeps_a_sample_of_each_training_set(inject):
    inject(room=5)
    own = [AUTO, f"model._target_={curve.path(tight_net)}", "++data.batch_sizes.unlabelled=3"]
    run = cookbook.run([*cookbook.METHODS["fixmatch"][0], *own])
    assert run.history[-1]["train/accumulate"] == 3


def tight_net(**options):
    """One rank runs out before the loss gets to its collectives."""
    net = cookbook.net(**options)
    net.register_forward_pre_hook(_refuse_a_large_batch)
    return net


def _refuse_a_large_batch(module, inputs):
    if torch.is_grad_enabled() and not fits(len(inputs[0]), step=1):
        run_out()


ON_RANKS = ["sam", "sums", "contrast", "moco", "two_phases"]


@pytest.mark.xdist_group("auto-accumulate")
class TestOnThreeRanks:
    @pytest.fixture
    def runs(self, on_ranks):
        own = [AUTO, f"model._target_={curve.path(tight_net)}"]
        fault = {"rank": 1, "room": 2}
        calls = {
            name: {"overrides": [*cookbook.METHODS[name][0], *own], "fault": fault}
            for name in ON_RANKS
        }
        late = tight(AUTO, "+task.in_backward=true")
        calls["auto"] = {"overrides": ["experiment=tiny", *late], "fault": {"rank": 2, "room": 3}}
        calls["fixed"] = ["experiment=tiny", *tight("trainer.accumulate=2")]
        return on_ranks("auto-accumulate", 3, calls)

    @pytest.mark.parametrize("name", ON_RANKS)
    def test_a_method_gives_a_plain_loops_weights(self, runs, name):
        assert curve.error_of(runs, name) is None
        assert "cuts its batch in 2 pieces" in (runs / name / "log.txt").read_text()
        cookbook.assert_as_plain(runs / name, cookbook.plain_loop(cookbook.METHODS[name][1]))

    def test_one_rank_runs_out_in_the_middle_of_its_backward_pass(self, runs):
        assert_same_bits(weights_and_losses(runs / "auto"), weights_and_losses(runs / "fixed"))


class Hungry(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Dropout(0.3), nn.Linear(6, 1))

    def forward(self, inputs):
        outputs = super().forward(inputs)
        torch.empty(len(inputs) * self.training, SAMPLE_BYTES // 4, device=inputs.device)
        return outputs


@pytest.mark.gpu
def test_on_a_gpu_with_a_cap_on_its_memory():
    gpu = torch.get_device_module(GPU)
    cap = gpu.memory_reserved() + 3.9 * SAMPLE_BYTES
    gpu.set_per_process_memory_fraction(cap / gpu.mem_get_info()[1])
    try:
        with pytest.raises(RunFailed, match="out of memory"):
            curve.train(*ON_GPU, folder="whole", model=Hungry)
        curve.train(*ON_GPU, AUTO, folder="auto", model=Hungry)
        curve.train(*ON_GPU, "trainer.accumulate=4", folder="fixed", model=Hungry)
    finally:
        gpu.set_per_process_memory_fraction(1.0)
    assert_same_bits(weights_and_losses("auto"), weights_and_losses("fixed"))
