"""Nothing on the way of a run counts on Linux."""

import os
import re
import signal
import sys

import pytest
import torch

from instep import Refused
from instep.runner.launch import placement
from tests import ROOT
from tests.helpers import TRAIN, assert_same_run, fit_tiny, summary

WITHOUT_LINUX = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT / "tests/without_linux", ROOT]))}


@pytest.mark.thorough
def test_ranks_with_loader_workers_are_stopped_killed_and_resumed(tiny, unbroken):
    words = ["trainer.gpus=2", "data.num_workers=1"]
    for step, number, status in ((15, signal.SIGINT, 130), (30, signal.SIGKILL, -9)):
        run = tiny(*words, env=WITHOUT_LINUX, fault={"what": "dawdle", "step": step})
        run.wait_for_note("dawdling", ranks=2)
        assert any("multiprocessing.spawn" in " ".join(each.cmdline()) for each in run.alive())
        os.killpg(run.process.pid, number)
        run.ends(status)
        assert summary("run")["step"] >= step - 7
    tiny(*words, env=WITHOUT_LINUX).ends()
    assert_same_run("run", unbroken(2))


@pytest.mark.thorough
def test_the_first_command_of_the_readme_works(start):
    start(*TRAIN, "debug=fast", "logger=wandb", "run_dir=run", env=WITHOUT_LINUX).ends()
    assert summary("run")["status"] == "finished"


def test_no_script_of_the_laptop_needs_bash_4_or_an_option_of_gnu():
    newer = r"declare -A|mapfile|readarray|\$\{\w+(,|\^|@)|&>>|\|&|wait -n|\[-1\]"
    of_gnu = r"readlink -f|sed -i |stat -c|date -d|grep -\w*P|\bnproc\b(?!-)|\.ONESHELL|ln -\w*r"
    for name in ("Makefile", "scripts/torchrun.sh"):
        assert not re.search(f"{newer}|{of_gnu}", (ROOT / name).read_text())


@pytest.mark.skipif(sys.platform == "darwin", reason="it may have Apple's GPU")
def test_apples_gpu_is_refused_where_there_is_none():
    with pytest.raises(Refused, match="no Apple GPU"):
        fit_tiny("run", "trainer.device=mps")


def test_apples_gpu_is_used_only_if_it_is_asked_for_and_by_one_rank(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("mps"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [placement.device_type(wish) for wish in ("auto", "mps")] == ["cpu", "mps"]
    with pytest.raises(Refused, match="runs one rank"):
        fit_tiny("run", "trainer.device=mps", "trainer.gpus=2")
