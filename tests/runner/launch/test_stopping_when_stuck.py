"""A stop signal is heard wherever the ranks are: they save if they can, and end either way."""

import os
import signal
import time
from pathlib import Path

import pytest

from instep import Callback, Plan
from tests import kit
from tests.helpers import assert_same_run, checkpoint, fit_tiny, summary, wait_for

pytestmark = pytest.mark.thorough


def stop(run, ranks=1):
    run.wait_for_note("fault", ranks)
    run.process.send_signal(signal.SIGTERM)


class Hanging(kit.Points):
    """The fault comes with the samples of step 13, the last of the first epoch."""

    def __getitem__(self, index):
        batch = next(Plan(seed=0, batch_size=16, eval_batch_size=1).train_indices(len(self), 12))
        is_training = any(Path(os.environ["NOTES"]).glob("seen.*"))
        if is_training and index in batch and kit.fault("hanging loader"):
            kit.sleep_for_ever()
        return super().__getitem__(index)


HANGING = f"data.train._target_={__name__}.Hanging"


def reach(run, step, ranks):
    wait_for(lambda: sum(note["step"] == step for note in run.notes("seen")) >= ranks)


@pytest.mark.parametrize(("ranks", "workers"), [(1, 0), (2, 1)])
def test_with_every_loader_stuck_the_last_step_is_saved(tiny, unbroken, ranks, workers):
    settings = [f"trainer.gpus={ranks}", f"data.num_workers={workers}", HANGING]
    run = tiny(*settings, fault={"what": "hanging loader"})
    reach(run, 12, ranks)
    stop(run, ranks)
    assert "Interrupted by SIGTERM, and saved" in run.ends(143, within=30).output
    assert checkpoint("run")["step"] == 12
    tiny(*settings).ends()
    assert_same_run("run", unbroken(ranks))


def test_a_stop_cuts_rank_0s_scoring_short(tiny, unbroken):
    run = tiny("trainer.gpus=2", fault={"what": "endless score", "step": 20})
    stop(run)
    run.ends(143, within=30)
    assert checkpoint("run")["step"] == 20 and list(checkpoint("run")["validations"]) == [10]
    tiny("trainer.gpus=2").ends()
    assert_same_run("run", unbroken(2))


class SlowToCatchUp(kit.Stream):
    def __iter__(self):
        for number, sample in enumerate(super().__iter__()):
            if number == 150 and kit.fault("slow stream"):
                kit.sleep_for_ever()
            yield sample


def test_a_stream_that_is_catching_up_stops_at_once(tiny):
    stream = [
        "~data.train",
        f"+data.train={{_target_:{__name__}.SlowToCatchUp,size:400}}",
        "data.sharded=false",
    ]
    fit_tiny("run", *stream, "trainer.max_steps=20")
    run = tiny(*stream, fault={"what": "slow stream"})
    stop(run)
    assert "Resume with" in run.ends(143, within=10).output and "has not come" not in run.output
    assert (checkpoint("run")["step"], summary("run")["status"]) == (20, "interrupted")


@pytest.mark.parametrize(
    ("ranks", "fault", "stack"),
    [
        (1, {"what": "sleep", "step": 13}, "sleep_for_ever"),
        (2, {"what": "hanging loader", "rank": 1}, "in __getitem__"),
        # Both ranks are blocked in C, where no signal handler runs.
        (2, {"what": "stray collective", "step": 13, "rank": 1}, "the task's own collective"),
    ],
)
def test_a_rank_that_is_stuck_in_a_step_is_named_and_all_end(tiny, ranks, fault, stack):
    run = tiny(f"trainer.gpus={ranks}", HANGING, fault=fault)
    (stuck,) = run.wait_for_note("fault")
    reach(run, 13, ranks=1)
    os.kill(stuck["pid"], signal.SIGTERM)
    output = run.ends(143, within=40).output
    assert output.count("without saving again") == 1 and stack in output and "Resume with" in output
    assert (checkpoint("run")["step"], summary("run")["status"]) == (10, "interrupted")


def test_the_command_ends_ranks_that_are_all_frozen(tiny):
    run = tiny("trainer.gpus=2", fault={"what": "keep the GIL", "step": 17})
    stop(run, ranks=2)
    assert "Every rank is frozen" in run.ends(143, within=60).output
    assert summary("run")["status"] == "interrupted"


class LongSteps(kit.Scripted):
    def misbehave(self, step):
        if step == 4:
            kit.note("fault")
        time.sleep({1: 0.5, 3: 8, 4: 17}.get(step, 0))


@pytest.mark.lengthy
def test_a_run_whose_steps_are_long_is_waited_for(tiny):
    run = tiny(f"task._target_={__name__}.LongSteps", "trainer.log_every=1")
    stop(run)
    assert "and saved" in run.ends(143).output and checkpoint("run")["step"] == 4


class ScoresOtherWeights(kit.Scripted):
    def score(self, rows):
        self.model[0].bias.add_(1)
        scores = super().score(rows)
        self.model[0].bias.sub_(1)
        return scores


def test_weights_that_a_validation_has_not_put_back_are_not_saved(tiny):
    task = f"task._target_={__name__}.ScoresOtherWeights"
    run = tiny(task, fault={"what": "endless score", "step": 20})
    stop(run)
    assert "was changing the weights" in run.ends(143).output and checkpoint("run")["step"] == 14


class LongCallback(Callback):
    def on_step(self, task, step):
        kit.note("fault")
        time.sleep(17)


@pytest.mark.lengthy
def test_a_long_callback_is_waited_for(tiny):
    run = tiny(f"+callbacks.long={{_target_:{__name__}.LongCallback,every:31}}")
    stop(run)
    assert "and saved" in run.ends(143).output and checkpoint("run")["step"] >= 31
