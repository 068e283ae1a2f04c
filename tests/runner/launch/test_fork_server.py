"""CPU ranks are forked from the command, after it has imported torch and before it has more."""

import re
import sys
from pathlib import Path

import pytest

from tests.helpers import TINY, TRAIN, assert_same_run, only_on_linux

pytestmark = [pytest.mark.thorough, only_on_linux]

MODULE = """
import os
from tests import kit
kit.note("imported", threads=os.environ.get("OMP_NUM_THREADS"))
class Net(kit.Net): ...
"""


def test_torch_is_imported_once_and_the_users_module_by_every_rank(start, unbroken, monkeypatch):
    reference = unbroken(2)
    monkeypatch.delenv("OMP_NUM_THREADS")
    Path("own.py").write_text(MODULE)
    words = [*TRAIN, *TINY, "trainer.gpus=2", "model._target_=own.Net", "run_dir=run"]
    done = start(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}, cold=True).ends()
    assert len(re.findall(r"(?m)^import time:.*\| +torch$", done.output)) == 1
    threads = {note["pid"]: note["threads"] for note in done.notes("imported")}
    assert threads == {done.process.pid: None} | {note["pid"]: "1" for note in done.notes("seen")}
    assert_same_run("run", reference)


SLOW_FORKS = """
import os, runpy, sys, time, traceback, psutil

def look_at_the_older_ranks():
    if "elastic" in "".join(frame.filename for frame in traceback.extract_stack()):
        time.sleep(0.7)
        own = psutil.Process()
        inherited = {each.laddr for each in own.net_connections()}
        opened = {each.laddr for rank in own.children() for each in rank.net_connections()}
        print("connections:", len(opened - inherited), flush=True)

os.register_at_fork(before=look_at_the_older_ranks)
sys.argv = sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_no_rank_connects_while_another_is_still_to_be_forked(start):
    words = [*TRAIN[1:], *TINY, "trainer.gpus=3", "trainer.max_steps=1"]
    output = start(sys.executable, "-c", SLOW_FORKS, *words).ends().output
    assert re.findall(r"connections: (\d+)", output) == ["0"] * 3
