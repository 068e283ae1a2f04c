"""The run folder belongs to the user: what they put there, delete or branch from."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from instep import Refused, RunFailed, fit, load_config, load_run
from tests import kit
from tests.helpers import (
    CONF,
    TINY,
    TRAIN,
    assert_same_run,
    checkpoint,
    contents,
    fit_tiny,
    summary,
)

pytestmark = [pytest.mark.thorough, pytest.mark.slow]

STEADY = ("schedule.final=1.0", "checkpoint.keep=1")  # so that a run's length changes no step


def resume(source, *overrides):
    return fit(load_config([f"resume={source}", *overrides], CONF))


def test_files_that_the_run_did_not_write_are_neither_deleted_nor_read():
    fit_tiny("whole", *STEADY)
    fit_tiny("run", *STEADY, "trainer.max_steps=10")
    folder = Path("run/checkpoints")
    for name in ("step_10_milestone.pt", "step_00000007.pt", "later.pt", ".mine.0123abcd.tmp"):
        shutil.copy(
            "whole/checkpoints/last.pt" if "later" in name else folder / "last.pt", folder / name
        )
    (folder / "export.pt").write_bytes(b"no checkpoint")
    own = {"last.pt", "best.pt", "previous.pt", "step_00000010.pt"}
    theirs = {name: data for name, data in contents(folder).items() if str(name) not in own}
    fit_tiny("run", *STEADY)
    assert_same_run("run", "whole")
    assert len(theirs) == 5 and theirs.items() <= contents(folder).items()
    assert not (folder / "step_00000010.pt").exists(), "its own are still tidied"


@pytest.mark.parametrize("name", ["error.txt", "curves.png"])
def test_a_new_run_does_not_take_a_folder_in_which_it_would_replace_a_file(name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    with pytest.raises(Refused, match="belongs to no training run"):
        fit_tiny("run")


def test_metrics_that_a_resume_cuts_are_kept():
    fit_tiny("run", "trainer.log_every=1")
    before = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/checkpoints/last.pt").unlink()
    for path in Path("run/checkpoints").iterdir():
        if checkpoint("run", path.name)["step"] == 60:
            path.unlink()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 61, "cut sh')
    fit_tiny("run", "trainer.log_every=1", "trainer.max_steps=57")
    assert (
        Path("run/metrics.cut.jsonl").read_text() == "".join(before[56:]) + '{"step": 61, "cut sh\n'
    )
    assert [line["step"] for line in load_run("run").history] == list(range(1, 58))


def test_with_every_checkpoint_damaged_nothing_is_touched():
    fit_tiny("run", "trainer.max_steps=20")
    for path in Path("run/checkpoints").iterdir():
        path.write_bytes(b"cut short")
    before = contents("run")
    with pytest.raises(Refused, match="Every checkpoint of this run is damaged"):
        fit_tiny("run")
    assert contents("run") == before


class Deletes(kit.Scripted):
    """Does what a user with `rm` would, after the last of the best steps."""

    def __init__(self, model, pattern):
        super().__init__(model)
        self.pattern = pattern

    def after_step(self):
        for path in Path("run/checkpoints").glob(self.pattern) if self.steps_done == 58 else ():
            path.unlink()


@pytest.mark.parametrize("pattern", ["step_*", "*"])
def test_checkpoints_that_are_deleted_during_a_run_do_not_end_it(pattern, unbroken):
    run = fit_tiny("run", f"task._target_={__name__}.Deletes", f"+task.pattern='{pattern}'")
    best = summary(unbroken(1))["best"]
    assert best["step"] < 58 and run.status == "finished"
    assert run.summary["best"]["step"] == (best["step"] if pattern == "step_*" else 60)
    assert checkpoint("run", "best.pt")["step"] == run.summary["best"]["step"]
    assert "was deleted" in Path("run/log.txt").read_text()


@pytest.mark.parametrize("name", ["summary.json", "run.json", "checkpoints/step_*.pt"])
def test_a_run_goes_on_without_a_file_that_can_be_made_again(name):
    fit_tiny("whole", *STEADY)
    fit_tiny("run", *STEADY, "trainer.max_steps=40")
    (path,) = Path("run").glob(name)
    path.write_text("") if path.suffix == ".json" else path.unlink()
    assert load_run("run").history
    resume("run", "trainer.max_steps=60")
    assert_same_run("run", "whole")


def test_a_finished_run_gets_its_empty_summary_back(unbroken):
    shutil.copytree(unbroken(1), "run")
    Path("run/summary.json").write_text("")
    resume("run")
    assert_same_run("run", unbroken(1))


def test_a_run_whose_config_is_ahead_of_it_goes_on():
    """As after a kill between the writing of config.yaml and of summary.json."""
    fit_tiny("run", "trainer.max_steps=20")
    config = Path("run/config.yaml")
    config.write_text(config.read_text().replace("max_steps: 20", "max_steps: 30"))
    assert resume("run").summary["step"] == 30


# ---- Branches


@pytest.mark.parametrize("step", [14, 28, 30])
def test_a_branch_goes_on_as_the_old_run_did_and_leaves_it_alone(step):
    fit_tiny("old", "checkpoint.keep_every=2", "+early_stop=loss", "early_stop.patience=9")
    before = contents("old")
    branch = [f"old/checkpoints/step_{step:08d}.pt", "run_dir=new"]
    assert resume(*branch, "trainer.max_time=0.001s").summary["step"] == step + 1
    resume(*branch)  # the same command again continues the branch
    assert_same_run("new", "old")
    assert contents("old") == before
    old, new = (json.loads(Path(name, "run.json").read_text()) for name in ("old", "new"))
    assert new["id"] != old["id"] and new["branched_from"] == str(Path(branch[0]).resolve())


def test_a_branch_may_change_its_rate_and_seed_on_other_ranks(start):
    old = fit_tiny("old", "checkpoint.keep_every=20")
    shutil.copy("old/checkpoints/step_00000040.pt", "before the spike.pt")
    changes = ["optimizer.lr=0.001", "seed=1", "trainer.gpus=2", "run_dir=new"]
    output = start(*TRAIN, *TINY[:2], "resume=before the spike.pt", *changes).ends().output
    assert "Resuming at step 40" in output and "optimizer.lr: 0.02 -> 0.001" in output
    lines = load_run("new").history
    assert lines[0]["step"] == 44 and lines[0]["train/lr"] == pytest.approx(
        next(line["train/lr"] for line in old.history if line["step"] == 44) / 20
    )
    assert resume("new", "trainer.max_steps=61", "trainer.gpus=1").summary["step"] == 61


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([], "needs a new run_dir"),
        (["run_dir=old"], "needs a new run_dir"),
        (["run_dir=other"], "holds another run"),
        (["run_dir=new", "model.plain=true"], "cannot be resumed with these changes"),
    ],
)
def test_a_branch_that_cannot_work_is_refused(overrides, said, unbroken):
    for name in ("old", "other"):
        shutil.copytree(unbroken(1), name)
    before = contents(".")
    with pytest.raises(Refused, match=said):
        resume("old/checkpoints/best.pt", *overrides)
    assert contents(".") == before


# ---- A disk that is really full


class FillsTheDisk(kit.Scripted):
    def __init__(self, model, when):
        super().__init__(model)
        self.when = when

    def fill(self):
        subprocess.run(["sh", "-c", "cat /dev/zero > disk/filler"], capture_output=True)

    def after_step(self):
        if self.steps_done == self.when:
            self.fill()

    def score(self, rows):
        if self.when == "test" and len(rows["index"]) == 53:
            self.fill()
        return {}


@pytest.mark.parametrize("when", [1, 58, "test"])
def test_a_full_disk_gives_its_cause_and_the_status_failed(when, start):
    """The first write to fail is to metrics.jsonl, to a checkpoint, and to summary.json."""
    mount = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    Path("disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*mount, "mount -t tmpfs x disk"]).returncode:
        pytest.skip("needs the right to mount a small disk")
    task = [f"task._target_={__name__}.FillsTheDisk", f"+task.when={when}", "run_dir=disk/run"]
    train = shlex.join([*TRAIN, *TINY, *task])
    script = f"mount -t tmpfs -o size=2m x disk; {train}; s=$?; cp -r disk/run kept; exit $s"
    output = start(*mount, script).ends(1).output
    assert "No space left on device" in output and "Traceback" not in output
    assert summary("kept")["status"] == "failed"
    assert "No space left on device" in summary("kept")["reason"]


class NeverScores(kit.Scripted):
    def score(self, rows):
        return {"error": float("nan")}


def test_a_run_whose_monitored_metric_is_never_finite_fails_and_is_not_tested():
    with pytest.raises(RunFailed, match="No validation gave a finite val/error"):
        fit_tiny("run", f"task._target_={__name__}.NeverScores", "checkpoint.monitor=val/error")
    assert (summary("run")["status"], summary("run")["metrics"]) == ("failed", {})
    assert checkpoint("run")["step"] == 60
