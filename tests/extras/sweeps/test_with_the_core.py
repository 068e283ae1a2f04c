"""Sweeps beside other features: secrets, kept code, Hydra and stored runs."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from instep import Refused, load_config, load_run
from instep.utils.files import read_csv
from tests import ROOT
from tests.engine.test_held_out_sets import (
    MORE,
    NONE,
    pytestmark,
)
from tests.helpers import TINY, TRAIN, assert_same_run, contents, fit_tiny, needs, summary
from tests.released.test_stored import STORED
from tests.runner.config.test_hydra_conventions import SHORT, experiment, steps_in, writes_to
from tests.runner.jobs.test_kept_code import assert_only_the_first_version_ran, write_own_task

pytestmark = pytest.mark.thorough


def test_a_sweep_and_compare_work_with_no_held_out_set_at_all(start):
    settings = [*NONE, "data.test=null", "data.test_fraction=0", "trainer.max_steps=4"]
    output = start(*TRAIN, *TINY, "-m", *settings, "seed=0,1", "run_dir=sweep").ends().output
    assert "the last checkpoint stands for the best" in output
    assert summary("sweep/seed-1")["metrics"] == {}
    table = start(sys.executable, ROOT / "scripts/compare.py", "sweep").ends().output
    assert table.count("finished") == 2


@needs("cuda_graph")
def test_a_stored_sweep_of_format_1_grows_and_is_compared(start):
    shutil.copytree(STORED / "format_1_sweep", "sweep")
    before = contents("sweep/optimizer.lr-0.01")
    settings = ["model=mlp", "model.hidden=2", "logger=none", "trainer.device=cpu"]
    settings += ["trainer.max_steps=4", "trainer.val_every=2", "run_dir=sweep"]
    settings += ["trainer.cuda_graph=auto"]  # the default of that release
    output = start(*TRAIN, "-m", *settings, "optimizer.lr=0.001,0.01,0.1").ends().output
    assert "Nothing to train in 2 of" in output and "have no effect" not in output
    assert contents("sweep/optimizer.lr-0.01") == before
    old_rows = read_csv(STORED / "format_1_sweep/summary.csv")
    assert read_csv(Path("sweep/summary.csv"))[:-1] == [row | {"threads": ""} for row in old_rows]

    table = start(sys.executable, ROOT / "scripts/compare.py", "sweep").ends().output.splitlines()
    assert table[0].split()[:3] == ["run", "optimizer.lr", "status"]
    assert table[3].split()[:6] == ["optimizer.lr-0.01", "0.01", "finished", "4", "4", "2.154"]


def test_a_sweep_that_is_meant_for_submitit_does_not_run_here(start):
    with pytest.raises(Refused, match="add launcher=slurm"):
        load_config(["hydra/launcher=submitit_slurm"])
    in_file = experiment("hydra: {launcher: {_target_: plugins.submitit.SlurmLauncher}}")
    done = start(*TRAIN, "--config-dir=own", in_file, "-m", "seed=0,1").ends(2)
    assert "add launcher=slurm" in done.output and not Path("runs").exists()


def test_a_sweep_cannot_vary_a_secret(tiny):
    assert "cannot vary a secret" in tiny("-m", "+vars.pass" + "word=one,two").ends(2).output


def test_a_sweep_keeps_its_code_once_and_all_trials_run_that(start):
    done = start(sys.executable, TRAIN[1], *write_own_task(), "-m", "seed=0,1").ends(1)
    assert_only_the_first_version_ran(done.notes("built"))
    (archive,) = Path("run").rglob("code-*.zip")
    for record in Path("run").glob("*/run.json"):
        assert json.loads(record.read_text())["launches"][0]["code"] == f"../{archive.name}"


@pytest.mark.lengthy
def test_a_sweep_goes_on_with_a_new_worker_if_its_worker_is_killed(tiny, unbroken):
    sweep = tiny("-m", "seed=1,0", fault={"what": "dawdle", "step": 15})
    sweep.wait_for_note("dawdling")
    (worker,) = [process for process in sweep.alive() if process.ppid() == sweep.process.pid]
    worker.kill()
    (sweep.notes_folder / "hurry").touch()
    assert "Traceback" not in sweep.ends(1).output
    assert_same_run("run/seed-0", unbroken(1))


def test_compare_shows_every_held_out_set(start):
    run = fit_tiny("run", *MORE)
    table = start(sys.executable, ROOT / "scripts/compare.py", "run").ends().output
    for name in ("val_ood/loss", "test_ood/loss"):
        assert name in table and f"{run.metrics[name]:.4g}" in table


def test_each_trial_has_its_number_and_its_folder(tiny):
    own = [*writes_to("${hydra:runtime.output_dir}"), "+vars.number=${hydra:job.num}"]
    tiny("-m", "seed=5,3", "trainer.gpus=2", SHORT, *own).ends()
    assert [load_run(f"run/seed-{seed}").config.vars.number for seed in (5, 3)] == [0, 1]
    assert steps_in("run/seed-5") == steps_in("run/seed-3") == [1, 2]
