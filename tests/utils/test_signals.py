import os
import shlex
import signal
import sys

import pytest

from tests.helpers import assert_same_run, checkpoint, summary, wait_for

DAWDLE = {"what": "dawdle", "step": 15}


def last_steps(run):
    seen = run.notes("seen")
    return {max(n["step"] for n in seen if n["rank"] == rank) for rank in {n["rank"] for n in seen}}


@pytest.mark.parametrize(
    ("number", "target"),
    [
        (signal.SIGTERM, "launcher"),
        (signal.SIGHUP, "launcher"),
        (signal.SIGUSR1, "group"),
        (signal.SIGUSR1, "rank"),
        (signal.SIGTERM, "everyone"),
        (signal.SIGTERM, "fork server"),
    ],
)
def test_a_signal_makes_all_ranks_save_the_same_step(tiny, number, target):
    run = tiny("trainer.gpus=2", "data.num_workers=2", fault=DAWDLE)
    one_rank = next(n["pid"] for n in run.wait_for_note("dawdling", 2) if n["rank"] == 1)
    everyone = [process.pid for process in run.alive()]  # as SLURM does it
    assert len(everyone) >= 8
    pids = {
        "launcher": [run.process.pid],
        "group": [-run.process.pid],
        "rank": [one_rank],
        "everyone": everyone,
        "fork server": [each.pid for each in run.alive() if each.ppid() == run.process.pid],
    }
    for pid in pids[target]:
        os.kill(pid, number)
    run.ends(128 + number, within=15)
    assert last_steps(run) == {checkpoint("run")["step"]} == {summary("run")["step"]}
    assert summary("run")["status"] == "interrupted" and 15 <= summary("run")["step"] < 60
    assert run.output.count("Resume with:") == 1 and "Error" not in run.output


@pytest.mark.thorough
@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_saves_and_prints_a_command_that_resumes(tiny, start, unbroken, ranks):
    folder = "my run, $x (é)"
    run = tiny(f"trainer.gpus={ranks}", "data.num_workers=1", f'run_dir="{folder}"', fault=DAWDLE)
    run.wait_for_note("dawdling", ranks)
    os.killpg(run.process.pid, signal.SIGINT)
    python, *words = shlex.split(run.ends(130, within=15).output.partition("Resume with: ")[2])
    assert python == "python" and last_steps(run) == {checkpoint(folder)["step"]}
    start(sys.executable, *words).ends()
    assert_same_run(folder, unbroken(ranks))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_ctrl_c_ends_at_once(tiny, ranks):
    run = tiny(f"trainer.gpus={ranks}", fault={"what": "sleep", "step": 15})
    run.wait_for_note("fault", ranks)
    wait_for(lambda: run.process.send_signal(signal.SIGINT) or run.process.poll() is not None, 10)
    run.ends(130)
    assert summary("run")["status"] == "interrupted" and checkpoint("run")["step"] == 14


@pytest.mark.thorough
def test_a_stop_cuts_a_validation_short_and_the_resumed_run_makes_up_for_it(tiny, unbroken):
    run = tiny("trainer.gpus=2", fault={"what": "dawdle in validation", "step": 20, "seconds": 2})
    os.kill(
        next(n["pid"] for n in run.wait_for_note("dawdling", 2) if n["rank"] == 1), signal.SIGTERM
    )
    run.ends(143, within=15)
    assert len(run.notes("dawdling")) < 7, "all seven batches were evaluated"
    assert checkpoint("run")["step"] == 20 and list(checkpoint("run")["validations"]) == [10]
    tiny("trainer.gpus=2").ends()
    assert_same_run("run", unbroken(2))


@pytest.mark.thorough
def test_a_killed_launcher_leaves_no_process(tiny):
    run = tiny("trainer.gpus=2", "data.num_workers=1", "logger=wandb", fault=DAWDLE)
    run.wait_for_note("dawdling", 2)
    assert any("wandb" in process.name() for process in run.alive())
    run.process.kill()
    run.ends(-signal.SIGKILL)


def test_a_signal_before_the_ranks_are_up_ends_cleanly(tiny, tmp_path):
    run = tiny("trainer.gpus=2", cold=True)
    wait_for(lambda: len(run.alive()) > 1)
    run.process.send_signal(signal.SIGUSR1)
    assert run.ends(138, within=10).output == "" and not (tmp_path / "run").exists()


def test_max_time_saves_and_exits_with_0(tiny):
    run = tiny("trainer.gpus=2", "trainer.max_time=3s", fault=DAWDLE).ends(0)
    assert summary("run")["status"] == "interrupted" and "Resume with:" in run.output
    assert last_steps(run) == {checkpoint("run")["step"]}
