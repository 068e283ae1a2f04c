import fcntl
import json
import os
import pty
import re
import shutil
import socket
import struct
import subprocess
import sys
import termios
import time
from pathlib import Path

import pytest

from tests import ROOT, kit
from tests.helpers import TINY, TRAIN, assert_same_run, read_terminal, summary

pytestmark = pytest.mark.thorough


@pytest.mark.lengthy
def test_eight_ranks_train_on_real_images_and_stop_early_together(start):
    stop = ["+early_stop=loss", "early_stop.patience=1", "early_stop.min_delta=1"]
    no_gpu = {"CUDA_VISIBLE_DEVICES": ""}
    done = start(*TRAIN, "trainer.gpus=8", *stop, env=no_gpu, cold=True).ends()
    (folder,) = Path("runs").iterdir()
    result = summary(folder)
    assert (result["status"], result["step"], result["world_size"]) == ("early_stopped", 46, 8)
    assert (result["metrics"]["val/samples"], result["metrics"]["test/samples"]) == (503, 797)
    assert result["metrics"]["test/accuracy"] > 0.75
    for line in (
        "NO GPU",
        "no API key",
        "wandb sync",
        "Stopped early",
        result["best"]["path"],
        "  test  ",
    ):
        assert done.output.count(line) == 1
    assert "\x1b" not in done.output and "\r" not in done.output
    assert len(list(folder.glob("wandb/offline-run-*"))) == 1
    assert (folder / "curves.png").exists() and "Stopped early" in (folder / "log.txt").read_text()


def test_the_same_seed_gives_the_same_bits_and_another_seed_does_not(unbroken):
    from tests.helpers import fit_tiny

    assert_same_run(fit_tiny("same").folder, unbroken(1))
    assert fit_tiny("other", "seed=1").metrics != summary("same")["metrics"]


def test_of_two_checkouts_each_runs_its_own_code_and_records_it(start):
    for name in ("src", "conf"):
        shutil.copytree(
            ROOT / name, Path("other", name), ignore=shutil.ignore_patterns("__pycache__")
        )
    git = ["git", "-C", "other", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    with Path("other/src/models/mlp.py").open("a") as file:
        file.write("MLP.train = lambda self, mode=True: print('THE OTHER CHECKOUT', flush=True)\n")
    Path("other/src/models/new.py").write_text("# not yet added\n")
    settings = ["debug=fast", "model=mlp", "trainer.device=cpu", "trainer.gpus=2", "run_dir=run"]
    assert (
        "THE OTHER CHECKOUT" in start(sys.executable, "other/src/train.py", *settings).ends().output
    )

    (launch,) = json.loads(Path("run/run.json").read_text())["launches"]
    assert (
        launch["commit"] == subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    )
    assert launch["command"] == " ".join(["python other/src/train.py", *settings])
    assert {"python", "torch"} <= launch["versions"].keys()
    diff = Path("run", launch["diff"]).read_text()
    assert "THE OTHER CHECKOUT" in diff and "not yet added" in diff


@pytest.mark.slow
def test_a_terminal_gets_one_progress_bar():
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("HHHH", 30, 120, 0, 0))
    fault = json.dumps({"what": "dawdle", "step": 50, "seconds": 0.2})
    environment = os.environ | {"TERM": "xterm", "FAULT": fault}
    process = subprocess.Popen(
        [*TRAIN, *TINY, "trainer.gpus=2"], stdout=theirs, stderr=theirs, env=environment
    )
    os.close(theirs)
    raw = read_terminal(ours)
    text = re.sub(r"\x1b\[[0-9;?]*\w", "", raw.decode())
    assert process.wait() == 0 and text.count("Finished") == 1
    assert re.search(r"━.* 5\d/60 loss [\d.]+  [\d,]+ samples/s  0:00:\d\d left", text)


def test_the_slowest_rank_is_named_and_the_timings_stay_out_of_the_metrics(tiny):
    done = tiny("trainer.gpus=3", f"task._target_={__name__}.Uneven", "logger=wandb").ends()
    speed, host = summary("run")["speed"], socket.gethostname()
    assert (speed["slowest_rank"], speed["slowest_host"]) == (2, host)
    assert f"the slowest is rank 2 on {host}" in done.output
    lines = [json.loads(line) for line in Path("run/speed.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == list(range(4, 61, 4))
    assert all(line.keys() == {"step", *speed} for line in lines)
    # Steps 9 to 12 hold a validation, and steps 5 to 8 a save.
    assert lines[2]["validation_share"] > 0 == lines[1]["validation_share"]
    assert lines[1]["saving_share"] > 0 == lines[0]["saving_share"]
    assert "speed" not in Path("run/metrics.jsonl").read_text()
    assert b"speed/slowest_rank" in next(Path("run/wandb").glob("offline*/*.wandb")).read_bytes()


class Uneven(kit.Scripted):
    def misbehave(self, step):
        time.sleep(0.08 if kit.rank() == 2 else 0.06)
