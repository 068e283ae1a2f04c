import os
import signal
from pathlib import Path

import pytest

from instep import fit, load_config
from tests.helpers import CONF, assert_same_run, checkpoint, fit_tiny, summary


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
    from tests.kit import Net

    run = fit_tiny("run")
    saved = checkpoint("run", "best.pt")
    assert (saved["format"], saved["step"]) == (1, run.summary["best"]["step"])
    assert saved["config"]["data"]["_target_"] == "${pkg:data.datasets.from_datasets}"
    assert list(saved["model"]) == list(Net().state_dict())
    assert checkpoint("run")["step"] == 60 > saved["step"]
    assert len(list(Path("run/checkpoints").glob("step_*"))) == 2
