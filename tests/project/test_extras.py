"""The core needs no extra, and an extra that is deleted takes only its own feature with it."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from instep import extras
from tests import ROOT
from tests.helpers import TINY, needs, summary

pytestmark = pytest.mark.slow

SHORT = ["trainer.max_steps=12", "trainer.device=cpu"]
ASKS_FOR = {
    "trainer.strategy=fsdp": "fsdp",
    "+trainer.slices=2": "slices",
    "trainer.cuda_graph=auto": "cuda_graph",
    "trainer.skip_nonfinite=1": "skipping",
    "trainer.recompute=true": "recompute",
    "checkpoint.save_frozen=false": "frozen_weights",
    "trainer.accumulate=auto": "auto_accumulate",
    "debug=profile": "profiling",
    "optimizer=muon": "muon",
    "logger=tensorboard": "tensorboard",
    "sweep=optuna": "sweeps",
    "sweep=halving": "sweeps",
    "launcher.parallel=2": "sweeps",
    "-m": "sweeps",
    "--check": "check",
}
NAMING_MODULES = """
import sys, tests
from instep import evaluate, fit, load_config
settings = ["experiment=tiny", "run_dir=run", "trainer.max_steps=3"]
fit(load_config(settings, tests.ROOT / "tests/conf"))
evaluate(fit(load_config(["resume=run", "trainer.max_steps=6"])))
print("loaded:", [name for name in sys.modules if ".extras." in name])
"""


@pytest.fixture
def bare():
    """This project, with every extra deleted by hand."""
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, name)
    for name in extras.present():
        shutil.rmtree(f"src/extras/{name}")
    return sys.executable, "src/train.py"


def test_a_plain_run_its_resume_and_its_evaluation_load_no_extra(start):
    assert "loaded: []" in start(sys.executable, "-c", NAMING_MODULES).ends().output


def test_without_any_extra_a_run_has_the_same_hash(start, bare, unbroken):
    start(*bare, *TINY, "run_dir=run", "trainer.gpus=2").ends()
    assert summary("run")["weights_hash"] == summary(unbroken(2))["weights_hash"]
    assert not re.search("slices|strategy|save_frozen|halving", Path("run/config.yaml").read_text())


def test_what_needs_a_deleted_extra_is_refused_in_one_line(start, bare):
    Path("conf/experiment/mine.yaml").write_text("# @package _global_\ntrainer: {slices: 2}\n")
    for setting, name in (ASKS_FOR | {"experiment=mine": "slices"}).items():
        (line,) = start(*bare, setting).ends(2).output.splitlines()
        assert f"`{name}`" in line
    assert not Path("runs").exists()


@pytest.mark.parametrize("stored", ["format_1", "format_2"])  # with a CUDA graph, and with FSDP
def test_a_run_that_used_a_deleted_extra_is_evaluated_and_resumed(start, bare, stored):
    shutil.copytree(ROOT / "tests/stored" / stored, "run")
    start(sys.executable, "src/eval.py", "ckpt=run", "split=val", "run_dir=out").ends()
    best = summary("run")["best"]["value"]
    assert summary("out")["metrics"]["val/loss"] == pytest.approx(best, rel=1e-4)
    start(*bare, "resume=run", "trainer.max_time=null").ends()
    assert summary("run")["status"] == "finished"


@needs("slices")
def test_a_run_with_slices_is_not_resumed_without_them(start, tiny, bare):
    tiny("trainer.slices=2", "trainer.max_steps=2").ends()
    assert "`slices`" in start(*bare, "resume=run", "trainer.max_steps=4").ends(2).output


def test_the_help_and_the_printed_config_know_the_extras(start):
    train = sys.executable, ROOT / "src/train.py"
    shown = start(*train, "--cfg", "job").ends().output
    for key, each in extras.KEYS.items():
        assert (f" {key.partition('.')[2]}:" in shown) == (each.extra in extras.present())


def test_a_run_that_holds_the_keys_of_deleted_extras_is_resumed(start, bare, unbroken):
    shutil.copytree(unbroken(1), "run")
    start(*bare, "resume=run", "--config-dir", TINY[1], "trainer.max_steps=62").ends()
    assert summary("run")["step"] == 62
