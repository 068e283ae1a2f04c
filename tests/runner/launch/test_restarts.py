from pathlib import Path

import psutil
import pytest

from tests.helpers import assert_same_run, summary

pytestmark = pytest.mark.thorough


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=pytest.mark.lengthy), 2])
def test_a_run_that_dies_and_then_hangs_ends_with_the_same_bits(tiny, unbroken, ranks):
    last = {"rank": ranks - 1}
    faults = [{"what": "kill", "step": 17, **last}, {"what": "sleep", "step": 33, **last}]
    settings = [f"trainer.gpus={ranks}", "trainer.timeout=5s", "launcher.restarts=2"]
    output = tiny(*settings, fault={"in turn": faults}).ends().output
    assert "Resuming at step 14" in output and "Resuming at step 30" in output
    assert "sleep_for_ever" in output and "restart 2 of 2" in Path("run/log.txt").read_text()
    assert_same_run("run", unbroken(ranks))


@pytest.mark.parametrize(
    ("steps", "restarts", "verdict"),
    [
        ([17, 18, 18], 5, "failed twice at step 18"),
        ([17, 18], 1, "used all of launcher.restarts=1"),
    ],
)
@pytest.mark.lengthy
def test_it_gives_up(tiny, steps, restarts, verdict):
    faults = {"in turn": [{"what": "raise", "step": step} for step in steps]}
    run = tiny(f"launcher.restarts={restarts}", fault=faults).ends(1)
    assert verdict in run.output and run.output.count("Starting the run again") == len(steps) - 1
    assert (summary("run")["status"], summary("run")["failed_at"]) == ("failed", 18)


def test_a_stop_or_a_refusal_is_no_reason_to_restart(tiny):
    stopped = tiny("launcher.restarts=1", fault={"what": "terminate", "step": 17}).ends(143)
    refused = tiny("launcher.restarts=1", "run_dir=other", "checkpoint.monitor=val/nope").ends(2)
    assert "Starting the run again" not in stopped.output + refused.output


def test_a_launcher_that_is_killed_at_start_up_is_no_ctrl_c_and_is_restarted(tiny, unbroken):
    run = tiny("trainer.gpus=2", "launcher.restarts=1", fault={"what": "slow start", "once": True})
    parent = psutil.Process(run.wait_for_note("fault")[0]["pid"]).parent()
    assert parent in run.alive()
    parent.kill()
    assert "restart 1 of 1" in run.ends().output and "SIGINT" not in run.output
    assert_same_run("run", unbroken(2))
