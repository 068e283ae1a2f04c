"""A large checkpoint is written while training goes on, and keeps every promise of a small one."""

import os
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from instep import Callback, RunFailed
from instep.runner.launch.local import LINGER_SECONDS
from instep.utils import checkpoint_copy, checkpoint_file, host, signals
from tests import curve, kit
from tests.helpers import assert_same_bits, assert_same_run, checkpoint, fit_tiny, summary, wait_for

pytestmark = pytest.mark.slow


class Large(kit.Scripted):
    """Each step changes all of its ballast, so a write without a copy would show."""

    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("ballast", torch.zeros(checkpoint_copy.LEAST_BYTES // 4))

    def after_step(self):
        self.ballast += 1


class Watched(Large):
    def after_step(self):
        super().after_step()
        AT_STEP.get(int(self.steps_done), lambda: None)()


AT_STEP = {}
SETTINGS = ["trainer.max_steps=24", "checkpoint.keep_every=7"]


def train(folder, *extra, task=Watched):
    return fit_tiny(folder, f"task._target_={curve.path(task)}", *SETTINGS, *extra)


@pytest.fixture
def disk(monkeypatch):
    """A write in the background waits until this event is set."""
    is_ready, to_file = threading.Event(), checkpoint_copy.Copy.to_file

    def slowly(self, path):
        wait_for(lambda: is_ready.is_set() or self.is_dropped)
        to_file(self, path)

    monkeypatch.setattr(checkpoint_copy.Copy, "to_file", slowly)
    yield is_ready
    AT_STEP.clear()


def test_training_goes_on_and_the_file_is_that_of_a_run_without_the_memory(disk, monkeypatch):
    def nothing_counts_yet():
        assert not list(Path("run").glob("checkpoints/*.pt")) and not summary("run").get("step")
        disk.set()

    AT_STEP[9] = nothing_counts_yet
    train("run")
    AT_STEP.clear()
    disk.clear()  # so a write in the background would never end
    monkeypatch.setattr(host, "free_memory", lambda: checkpoint_copy.LEAST_BYTES)
    train("plain")
    assert_same_run("run", "plain")
    names = sorted(path.name for path in Path("plain/checkpoints").iterdir())
    assert names == sorted(path.name for path in Path("run/checkpoints").iterdir())
    for name in names:
        assert checkpoint_file.is_whole(Path("run/checkpoints", name))
        ours, theirs = checkpoint("run", name), checkpoint("plain", name)
        assert ours["task"]["ballast"].eq(ours["step"]).all()
        for key in ("model", "phases", "kept"):
            assert_same_bits(ours[key], theirs[key])


@pytest.mark.parametrize("ending", ["signal", "error"])
def test_a_stop_or_an_error_waits_for_the_file(disk, ending):
    def end():
        threading.Timer(0.5, disk.set).start()
        if ending == "error":
            raise ValueError
        os.kill(os.getpid(), signal.SIGTERM)

    AT_STEP[8] = end
    with pytest.raises((KeyboardInterrupt, RunFailed)):
        train("run")
    assert checkpoint("run", "step_00000007.pt")["step"] == 7
    assert checkpoint("run")["step"] == (7 if ending == "error" else 8)
    AT_STEP.clear()
    train("run"), train("unbroken")
    assert_same_run("run", "unbroken")


class OnASlowDisk(Large):
    """The first write goes on only when the fault is older than a failed run's last seconds."""

    def __init__(self, model):
        super().__init__(model)
        to_file = checkpoint_copy.Copy.to_file

        def late(copy, path):
            (fault,) = wait_for(lambda: list(Path(os.environ["NOTES"]).glob("fault.*")))
            wait_for(lambda: time.time() > fault.stat().st_mtime + LINGER_SECONDS)
            to_file(copy, path)

        checkpoint_copy.Copy.to_file = late


@pytest.mark.thorough
def test_an_error_on_another_rank_waits_for_the_file_too(tiny):
    words = [f"task._target_={curve.path(OnASlowDisk)}", *SETTINGS, "trainer.gpus=2"]
    output = tiny(*words, fault={"what": "raise", "step": 8, "rank": 1}).ends(1).output
    assert "Rank 1 on" in output and "the task's own mistake" in output
    assert checkpoint("run")["step"] == 7


def test_a_second_ctrl_c_does_not_wait_for_it(disk):
    def insist():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(2 * signals.ECHO_SECONDS)
        os.kill(os.getpid(), signal.SIGINT)

    AT_STEP[8] = insist
    with pytest.raises(KeyboardInterrupt):
        train("run")
    assert not list(Path("run/checkpoints").iterdir())


class Reads(Callback):
    def on_step(self, task, step):
        return {"saved": checkpoint("run")["step"]}


def test_a_callback_finds_the_file_of_the_last_save(disk):
    AT_STEP[8] = threading.Timer(0.5, disk.set).start
    run = train("run", f"+callbacks.reads={{_target_:{curve.path(Reads)},every:8}}")
    assert [line["reads/saved"] for line in run.history if "reads/saved" in line] == [7, 14, 21]


def test_a_write_that_fails_ends_all_ranks_and_leaves_the_older_files(tiny):
    words = [f"task._target_={curve.path(Large)}", *SETTINGS, "trainer.gpus=2"]
    train("run", "trainer.max_steps=7", task=Large)
    fault = {"what": "full disk", "step": 8, "rank": 0, "limit": 2**20}
    assert "step 10 could not be saved" in tiny(*words, fault=fault).ends(1).output
    assert checkpoint("run")["step"] == summary("run")["step"] == 7
    assert not list(Path("run/checkpoints").glob(".*"))


@pytest.mark.parametrize(
    ("memberships", "folder", "limit", "taken"),
    [
        ("0::/job/step\n", "job", "memory.max", "anon"),
        ("4:memory:/job/step\n0::/\n", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_a_job_counts_and_its_file_cache_does_not(memberships, folder, limit, taken):
    for group, most in ((Path(folder), "1000\n"), (Path(folder, "step"), "max\n")):
        group.mkdir(parents=True)
        (group / limit).write_text(most)
        (group / "memory.stat").write_text(f"{taken} 300\nfile 650\n")
    assert list(host.room_in_cgroups(memberships, Path())) == [700]
