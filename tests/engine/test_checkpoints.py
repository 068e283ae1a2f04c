import errno
import os
import signal
import stat
import time
from pathlib import Path

import pytest

from instep import RunFailed, fit, load_config
from instep.engine import checkpoints
from instep.utils import checkpoint_file
from tests import kit
from tests.helpers import CONF, assert_same_run, checkpoint, fit_tiny, read_notes, summary


def test_a_kill_in_the_middle_of_a_save_keeps_the_one_before(tiny, unbroken):
    tiny(fault={"what": "die while saving", "step": 14}).ends(-signal.SIGXFSZ)
    (partial,) = Path("run/checkpoints").glob(".*.tmp")
    assert 0 < partial.stat().st_size < Path("run/checkpoints/last.pt").stat().st_size
    assert checkpoint("run")["step"] == 10
    fit(load_config(["resume=run"], CONF))
    assert_same_run("run", unbroken(1))
    assert not partial.exists()


def test_a_full_disk_fails_all_ranks_with_the_cause_and_keeps_the_older_files(tiny):
    done = tiny("trainer.gpus=2", fault={"what": "full disk", "rank": 0, "step": 14}).ends(1)
    assert done.output.count("step 14 could not be saved") == 1 and "File too large" in done.output
    assert summary("run")["status"] == "failed"
    assert [checkpoint("run", name)["step"] for name in ("last.pt", "best.pt", "previous.pt")] == [
        10,
        10,
        7,
    ]
    assert not list(Path("run/checkpoints").glob(".*"))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x10
    path.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize("damage", [cut_short, flip_a_byte])
@pytest.mark.parametrize(("raises_at", "before"), [(16, 10), (21, 14)])  # step 20 is also the best
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(
    damage, raises_at, before, inject, capsys
):
    fit_tiny("unbroken", "checkpoint.keep=1")
    inject(what="raise", step=raises_at)
    with pytest.raises(Exception, match="own mistake"):
        fit_tiny("run", "checkpoint.keep=1")
    damage(Path("run/checkpoints/last.pt"))
    inject()
    fit_tiny("run", "checkpoint.keep=1")
    printed = capsys.readouterr()
    assert "last.pt is damaged" in printed.err and f"Resuming at step {before}," in printed.out
    assert Path("run/checkpoints/last.pt.damaged").exists()
    assert_same_run("run", "unbroken")


def test_the_clock_saves_between_validations(inject):
    inject(what="raise", step=9)
    with pytest.raises(Exception, match="own mistake"):
        fit_tiny("run", "checkpoint.every=null", "checkpoint.interval=0.0001s")
    assert checkpoint("run")["step"] == 8


def test_a_checkpoint_holds_the_models_plain_state_dict():
    run = fit_tiny("run")
    saved = checkpoint("run", "best.pt")
    assert (saved["format"], saved["step"]) == (1, run.summary["best"]["step"])
    assert saved["config"]["data"]["_target_"] == "${pkg:data.datasets.from_datasets}"
    assert list(saved["model"]) == list(kit.Net().state_dict())
    assert checkpoint("run")["step"] == 60 > saved["step"]
    assert len(list(Path("run/checkpoints").glob("step_*"))) == 2


def step_files(folder):
    return [int(path.stem[5:]) for path in sorted(Path(folder, "checkpoints").glob("step_*.pt"))]


@pytest.mark.slow
def test_keep_every_keeps_its_steps_for_good_beside_the_best(inject, unbroken):
    inject(what="raise", step=38)
    with pytest.raises(RunFailed, match="own mistake"):
        fit_tiny("run", "checkpoint.keep_every=9")
    inject()
    fit(load_config(["resume=run", "checkpoint.keep_every=25"], CONF))
    assert step_files("run") == sorted({9, 18, 27, 36, 50, *step_files(unbroken(1))})
    assert [checkpoint("run", f"step_{n:08d}.pt")["step"] for n in (9, 36, 50)] == [9, 36, 50]
    assert_same_run("run", unbroken(1))


@pytest.mark.slow
def test_a_kept_step_serves_a_resume_when_all_newer_files_are_damaged(inject, capsys):
    settings = ["checkpoint.keep_every=4", "trainer.val_every=60"]
    fit_tiny("unbroken", *settings)
    inject(what="raise", step=15)
    with pytest.raises(RunFailed, match="own mistake"):
        fit_tiny("run", *settings)
    for name in ("last.pt", "previous.pt"):  # steps 14 and 12
        cut_short(Path("run/checkpoints", name))
    inject()
    fit_tiny("run", *settings)
    assert "Resuming at step 8," in capsys.readouterr().out
    assert step_files("run") == list(range(4, 61, 4))
    assert_same_run("run", "unbroken")


class SeesFilesLate(kit.Scripted):
    """On rank 1, last.pt stays the old file for a while, as it may on a network file system."""

    def __init__(self, model, looks):
        super().__init__(model)
        self.looks, self.stale_for = looks, 0
        if kit.rank() == 1:
            SeesFilesLate.current = self
            checkpoint_file.seal_of = SeesFilesLate.seal_of

    @staticmethod
    def seal_of(path, real=checkpoint_file.seal_of):
        task = SeesFilesLate.current
        if task.stale_for > 0:
            task.stale_for -= 1
            return b"the file before"
        kit.note("saw", step=int(task.steps_done), at=time.monotonic())
        return real(path)

    def loss(self, batch):
        kit.note("went on", step=int(self.steps_done), at=time.monotonic())
        self.stale_for = self.looks
        return super().loss(batch)


@pytest.fixture
def late(on_ranks):
    task = ["experiment=tiny", f"task._target_={__name__}.SeesFilesLate", "trainer.max_steps=9"]
    never = [*task, "+task.looks=1000000", "trainer.timeout=3s"]
    return on_ranks("barrier", 2, {"late": [*task, "+task.looks=6"], "never": never})


def test_no_rank_goes_on_until_every_rank_sees_the_new_checkpoint(late):
    saw = {note["step"]: note["at"] for note in read_notes(late / "late-notes", "saw")}
    went_on = [note for note in read_notes(late / "late-notes", "went on") if note["step"] == 7]
    assert sorted(note["rank"] for note in went_on) == [0, 1]
    assert all(note["at"] > saw[7] for note in went_on)
    assert summary(late / "late")["status"] == "finished"


def test_a_rank_that_never_sees_the_checkpoint_fails_the_run_and_is_named(late):
    errors = [note["error"] for note in read_notes(late / "never-notes", "result")]
    assert len(errors) == 2 and all("Ranks [1] cannot open the new" in each for each in errors)
    assert max(note["step"] for note in read_notes(late / "never-notes", "seen")) == 7


def test_a_folder_that_cannot_be_flushed_is_no_reason_to_fail(monkeypatch):
    def fsync_of_files_only(descriptor, fsync=os.fsync):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync_of_files_only)
    assert fit_tiny("run", "trainer.max_steps=8").status == "finished"


def test_the_barrier_lists_the_folder_which_makes_nfs_forget_an_old_name(monkeypatch):
    last = Path("last.pt").absolute()
    last.write_bytes(b"old")

    def listing_shows_the_new_file(folder, iterdir=Path.iterdir):
        if folder == last.parent:
            last.write_bytes(b"new")
        return iterdir(folder)

    monkeypatch.setattr(Path, "iterdir", listing_shows_the_new_file)
    assert checkpoints.save_barrier(last, b"new", timeout=5) == []
