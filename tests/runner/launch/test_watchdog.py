"""Ranks that die, raise or hang."""

import re
import socket
import threading
from pathlib import Path

import pytest

from instep.runner.launch.heartbeat import Heartbeat
from tests import kit
from tests.helpers import summary


def test_a_ranks_exception_is_shown_once_with_the_users_frames(tiny):
    run = tiny(
        "trainer.gpus=3", "data.num_workers=1", fault={"what": "raise", "rank": 1, "step": 12}
    )
    run.wait_for_note("fault")
    shown = run.ends(1, within=10).output.partition("Error: ")[2]
    assert shown.startswith(f"Rank 1 on {socket.gethostname()}, at step 12, failed:")
    assert run.output.count("ValueError: the task's own mistake") == 1
    assert (
        set(re.findall(r'File ".*/(.*)"', run.output)) == {"kit.py"}
        and len(shown.splitlines()) < 10
    )
    assert summary("run")["status"] == "failed" and "own mistake" in summary("run")["reason"]
    assert "loop.py" in Path("run/error.txt").read_text()


@pytest.mark.thorough
@pytest.mark.parametrize("rank", [0, 2])
def test_a_killed_rank_is_named_and_ends_all(tiny, rank):
    fault = {"what": "kill", "rank": rank, "step": 12}
    # Only a cold command has to silence torch's C++ log itself.
    run = tiny("trainer.gpus=3", "data.num_workers=1", fault=fault, cold=rank == 0)
    run.wait_for_note("fault")
    assert run.ends(1, within=10).output.count(f"Rank {rank} ") == 1 and "killed" in run.output
    assert "Traceback" not in run.output and "gloo" not in run.output
    assert summary("run")["status"] == "failed" and f"Rank {rank} " in summary("run")["reason"]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("what", "rank", "stack"),
    [
        ("sleep", 0, "sleep_for_ever"),
        ("keep the GIL", 1, "keep_the_gil"),
        ("freeze", 2, "gives no stack"),
    ],
)
def test_a_stuck_rank_is_named_with_its_stack(tiny, what, rank, stack):
    run = tiny(
        "trainer.gpus=3", "trainer.timeout=3s", fault={"what": what, "rank": rank, "step": 13}
    )
    run.wait_for_note("fault")
    late = re.findall(
        r"Rank (\d) on (\S+) did not arrive at step (\d+)", run.ends(1, within=25).output
    )
    assert late == [(str(rank), socket.gethostname(), "13")], run.output
    assert stack in run.output and "did not arrive" in summary("run")["reason"]


class LastHeardAtSetUp(kit.Scripted):
    """On a quick machine, many steps fit between a rank's last heartbeat and its freeze."""

    def __init__(self, model):
        super().__init__(model)
        if kit.rank() == 1:
            post, in_ddp, silent = Heartbeat.post, threading.Event(), threading.Event()

            def post_until_set_up(heartbeat):
                is_last = in_ddp.is_set()
                post(heartbeat)
                if is_last:
                    silent.set()
                    kit.sleep_for_ever()

            def wait_for_silence(_gradient):
                in_ddp.set()
                silent.wait()

            Heartbeat.post = post_until_set_up
            model[0].weight.register_hook(wait_for_silence)


@pytest.mark.thorough
def test_a_frozen_ranks_last_heartbeat_is_not_taken_for_the_present(tiny):
    task = f"task._target_={__name__}.LastHeardAtSetUp"
    fault = {"what": "freeze", "rank": 1, "step": 3}
    output = tiny("trainer.gpus=2", "trainer.timeout=2s", task, fault=fault).ends(1).output
    assert "longer than trainer.timeout (2s)" in output and "NCCL" not in output
    assert re.findall(r"Rank (\d) on \S+ did not arrive at step 3", output) == ["1"]


@pytest.mark.thorough
def test_a_collective_on_one_rank_only_is_explained(tiny):
    fault = {"what": "stray collective", "rank": 1, "step": 13}
    output = tiny("trainer.gpus=2", "trainer.timeout=3s", fault=fault).ends(1).output
    assert re.findall(r"Rank (\d) on \S+ did not arrive at step 13", output) == ["0"]
    assert "dist.all_reduce(torch.zeros(3))" in output and "every rank must call it" in output


def test_a_lone_rank_that_gets_nowhere_says_so_and_goes_on(tiny):
    fault = {"what": "dawdle", "step": 60, "seconds": 4}
    output = tiny("trainer.timeout=2s", fault=fault).ends().output
    assert output.count("Rank 0 has made no progress at step 60") == 1 and "in dawdle" in output


class StuckInFirstAllReduce(kit.Scripted):
    def __init__(self, model):
        super().__init__(model)
        if kit.rank() == 1:
            model[0].weight.register_hook(lambda _: kit.sleep_for_ever())


@pytest.mark.lengthy
def test_the_first_collectives_are_watched_though_the_model_is_still_being_built(tiny):
    task = f"task._target_={__name__}.StuckInFirstAllReduce"
    output = tiny("trainer.gpus=2", "trainer.timeout=2s", task).ends(1, within=90).output
    assert re.findall(r"Rank (\d) on \S+ did not arrive while setting up DDP", output) == ["1"]
    assert "sleep_for_ever" in output and "NCCL_DEBUG" in output


class NeverExits(kit.Scripted):
    def __init__(self, model):
        super().__init__(model)
        threading.Thread(target=kit.sleep_for_ever).start()


@pytest.mark.thorough
def test_ranks_that_cannot_exit_are_ended_and_the_run_counts(tiny):
    tiny("trainer.gpus=2", "trainer.timeout=4s", f"task._target_={__name__}.NeverExits").ends(0, 90)
    assert summary("run")["status"] == "finished"
