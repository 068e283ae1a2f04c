"""scripts/reproduce.py, in a checkout of its own."""

import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests import ROOT
from tests.helpers import TINY, contents, summary
from tests.released.test_stored import STORED

pytestmark = pytest.mark.thorough

REPRODUCE = (sys.executable, "scripts/reproduce.py", "run", "--out=again")
TASK = """
import os
from tests import kit

SCALE = 1.0


class Mine(kit.Scripted):
    def loss(self, batch):
        is_late = self.steps_done >= 13 and os.path.exists("drift")
        return SCALE * (2.0 if is_late else 1.0) * super().loss(batch)
"""
MINE = Path("src/tasks/mine.py")


def commit():
    who = ["-c", "user.name=test", "-c", "user.email="]
    for words in (["add", "src", "conf", "scripts"], [*who, "commit", "-qm", "A change"]):
        subprocess.run(["git", *words], check=True)


@pytest.fixture
def train(start):
    for name in ("src", "conf", "scripts"):
        shutil.copytree(ROOT / name, name, ignore=shutil.ignore_patterns("__pycache__"))
    MINE.write_text(TASK)
    subprocess.run(["git", "init", "-q"], check=True)
    commit()
    own = [*TINY, "task._target_=instep.tasks.mine.Mine", "run_dir=run"]
    return lambda *words, **options: start(sys.executable, "src/train.py", *own, *words, **options)


def test_a_run_comes_out_the_same_with_every_change_of_its_resumes(start, train):
    first = train("trainer.gpus=2", fault={"what": "terminate", "step": 17, "rank": 0})
    first.ends(128 + signal.SIGTERM)
    MINE.write_text(TASK.replace("SCALE = 1.0", "SCALE = 0.5"))
    commit()
    train("optimizer.lr=0.05", fault={"what": "kill", "step": 38}).ends(-signal.SIGKILL)
    train("trainer.max_steps=50").ends()
    MINE.unlink()  # today's code could not train it at all
    before = contents("run")

    output = start(*REPRODUCE).ends().output
    assert output.count("=== Steps") == 3 and "The same up to step 50" in output
    assert summary("again")["weights_hash"] == summary("run")["weights_hash"]
    assert summary("again")["metrics"] == summary("run")["metrics"]
    assert contents("run") == before and not MINE.exists()


def test_it_names_the_first_step_that_differs_and_steps_checks_only_the_start(start, train):
    train().ends()
    record = Path("run/run.json")
    record.write_text(record.read_text().replace('"numpy": "', '"numpy": "0.'))
    Path("drift").touch()
    output = start(*REPRODUCE).ends(1).output
    assert "first step that differs is 16. Step 12 is still" in output and "numpy: 0." in output

    assert "not empty" in start(*REPRODUCE).ends(2).output
    assert "Use --steps 4" in start(*REPRODUCE, "--steps=3").ends(2).output
    start(*REPRODUCE, "--steps=12", "--out=start").ends()
    assert summary("start")["step"] < 60
    start(*REPRODUCE, "--steps=16", "--out=further").ends(1)


def test_code_that_the_checkout_has_never_had_needs_trust(start, train):
    MINE.write_text(f"{TASK}\nopen('ran', 'w')\n")
    train("trainer.max_steps=4").ends()
    MINE.write_text(TASK)
    Path("ran").unlink()
    assert "src/tasks/mine.py" in start(*REPRODUCE).ends(2).output
    assert not Path("ran").exists() and not Path("again").exists()
    start(*REPRODUCE, "--trust").ends()
    assert Path("ran").exists()


def test_a_stored_config_or_archive_cannot_slip_code_in(start, train):
    train("trainer.max_steps=4").ends()
    config = Path("run/launch-1.yaml")
    honest = config.read_text()
    for target in ("os.system", "instep.gone.os.system"):
        config.write_text(honest.replace("tests.kit.Net", target))
        assert "add --trust" in start(*REPRODUCE).ends(2).output
    config.write_text(honest)

    (archive,) = Path("run").glob("code-*.zip")
    with zipfile.ZipFile(archive) as opened:
        files = {name: opened.read(name) for name in opened.namelist()}
    with zipfile.ZipFile(archive, "w") as opened:
        for name, content in files.items():
            moved = content.replace(b'"conf/eval.yaml"', b'"../eval.yaml"')
            opened.writestr(
                name.replace("conf/eval.yaml", "../eval.yaml"),
                moved if name == "code.json" else content,
            )
    assert "outside its folder" in start(*REPRODUCE, "--trust").ends(2).output


@pytest.mark.lengthy
def test_a_pruned_trial_of_the_bundled_sample_is_reproduced_with_its_threads(start, train):
    words = ["sweep=halving", "halving.first_step=5", "optimizer.lr=1e-6,1e-3", "model=mlp"]
    words += ["trainer.max_steps=8", "trainer.device=cpu", "logger=none", "run_dir=sweep"]
    start("env", "OMP_NUM_THREADS=2", sys.executable, "src/train.py", *words).ends()
    output = start(*REPRODUCE[:2], "sweep/optimizer.lr-1e-06", "--out=again").ends().output
    assert "The same up to step 5: the weights have the hash" in output
    assert f'"threads": {min(2, os.cpu_count())}' in Path("again/run.json").read_text()


def test_a_run_from_before_code_was_kept_is_refused_with_its_commit(start):
    said = start(sys.executable, ROOT / REPRODUCE[1], STORED / "format_1").ends(2).output
    assert "has no code-HASH.zip" in said
