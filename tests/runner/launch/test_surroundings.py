"""What a terminal, a cleaner of TMPDIR and a full disk may do to a run."""

import json
import os
import pty
import shutil
import signal
import subprocess
import termios
from pathlib import Path

import psutil
import pytest
import torch

from tests import kit
from tests.helpers import (
    TINY,
    TRAIN,
    assert_same_run,
    behind_a_mount,
    checkpoint,
    only_on_linux,
    read_terminal,
    summary,
    wait_for,
)

pytestmark = pytest.mark.thorough

DAWDLE = {"what": "dawdle", "step": 15}


class Heavy(kit.Points):
    """Its batches are too large to travel inside a worker's message."""

    def __getitem__(self, index):
        return *super().__getitem__(index), torch.zeros(2**15)


class Chatty(kit.Scripted):
    def loss(self, batch):
        print("step", int(self.steps_done) + 1, "of rank", kit.rank(), "." * 200)
        return super().loss(batch[:3])


HEAVY = [f"data.train._target_={__name__}.Heavy", f"task._target_={__name__}.Chatty"]


@pytest.mark.lengthy
@only_on_linux
def test_a_run_needs_nothing_in_tmpdir_and_leaves_nothing_there(tiny, tmp_path):
    (tmp := tmp_path / "tmp").mkdir()
    settings = ["trainer.gpus=2", "data.num_workers=1", "logger=wandb", *HEAVY]
    run = tiny(*settings, fault=DAWDLE, env={"TMPDIR": str(tmp)}, cold=True)
    run.wait_for_note("dawdling", 2)
    shutil.rmtree(tmp)
    step = max(note["step"] for note in run.notes("seen")) + 5  # past what the loaders have ready
    wait_for(lambda: any(n["step"] == step for n in run.notes("seen")), explain=lambda: run.output)
    run.process.terminate()
    run.ends(143)
    assert checkpoint("run")["step"] == max(note["step"] for note in run.notes("seen"))

    tmp.mkdir(exist_ok=True)
    tiny(*settings, env={"TMPDIR": str(tmp)}, cold=True).ends()
    assert {path.name.partition("_")[0] for path in tmp.iterdir()} <= {"torchinductor"}  # a cache


def test_with_tmpdir_full_a_stop_still_saves(start):
    Path("tmp").mkdir()
    small = behind_a_mount("mount -t tmpfs -o size=64k none tmp")
    words = [*TRAIN, *TINY, "run_dir=run", "trainer.gpus=2"]
    run = start(*small, *words, fault=DAWDLE, env={"TMPDIR": str(Path("tmp").absolute())})
    run.wait_for_note("dawdling", 2)
    with pytest.raises(OSError, match="No space"):
        Path(f"/proc/{run.process.pid}/cwd/tmp/filler").write_bytes(bytes(2**20))
    run.process.terminate()
    run.ends(143, within=30)
    assert checkpoint("run")["step"] == max(note["step"] for note in run.notes("seen"))


def suspend(run):
    ranks = [psutil.Process(note["pid"]) for note in run.wait_for_note("dawdling", 2)]
    run.process.send_signal(signal.SIGTSTP)
    everyone = [*ranks, psutil.Process(run.process.pid)]
    wait_for(lambda: {process.status() for process in everyone} == {psutil.STATUS_STOPPED}, 20)


def test_ctrl_z_suspends_the_ranks_and_fg_continues_them(tiny, unbroken):
    run = tiny("trainer.gpus=2", "data.num_workers=1", fault=DAWDLE)
    suspend(run)
    (run.notes_folder / "hurry").touch()
    run.process.send_signal(signal.SIGCONT)
    run.ends()
    assert_same_run("run", unbroken(2))


def test_a_suspended_command_that_is_killed_leaves_no_process(tiny):
    run = tiny("trainer.gpus=2", fault=DAWDLE)
    suspend(run)
    run.process.kill()
    run.ends(-signal.SIGKILL)


@pytest.mark.slow
def test_a_run_goes_on_while_its_terminal_is_paused_and_loses_no_line(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcflow(theirs, termios.TCOOFF)  # what Ctrl-S does
    words = [*TRAIN, *TINY, "run_dir=run", "trainer.gpus=2", "trainer.timeout=5s", HEAVY[1]]
    environment = os.environ | {"TERM": "xterm", "FAULT": json.dumps({})}
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=environment) as process:
        try:
            ended = lambda: Path("run/summary.json").exists() and summary("run")["reason"]  # noqa: E731
            assert wait_for(ended, 120).startswith("Finished")
        finally:
            termios.tcflow(theirs, termios.TCOON)
            os.close(theirs)
            shown = read_terminal(ours)
    assert process.returncode == 0 and shown.count(b"of rank") == 120 and b"Finished" in shown
