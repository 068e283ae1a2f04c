"""A sweep on a real SLURM."""

import csv
import re
from pathlib import Path

import pytest

from tests import ROOT
from tests.extras.sweeps.test_side_by_side import Telling
from tests.helpers import TINY, TRAIN, assert_same_run, read_notes, wait_for
from tests.runner.launch.test_slurm import (
    DAWDLE,
    TWO_NODES,
    ask,
    cluster,  # noqa: F401
    ended,
    hurry_once_requeued,
    logs,
    project,  # noqa: F401
    pytestmark,  # noqa: F401
    sbatch,
    submit,
)


@pytest.mark.lengthy
def test_a_sweep_is_one_array_whose_tasks_requeue_on_their_own(start, inject, unbroken):
    notes = inject(**DAWDLE)
    job = re.search(
        r"Submitted job (\d+), an array of 2",
        submit(start, "-m", "seed=0,1", "run_dir=sweep").output,
    )[1]
    wait_for(
        lambda: len({note["pid"] for note in read_notes(notes, "dawdling")}) == 2, explain=logs
    )
    ask("scancel", "--batch", "--signal=USR1", f"{job}_0")
    hurry_once_requeued(f"{job}_0", notes)
    assert [ended(f"{job}_{task}")["Restarts"] for task in (0, 1)] == ["1", "0"]
    assert_same_run("sweep/seed-0", unbroken(1))
    with Path("sweep/summary.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 2


@pytest.mark.lengthy
def test_an_array_is_throttled_and_halving_submits_one_round_at_a_time(start, inject, unbroken):
    inject()
    words = [
        "sweep=halving",
        "halving.first_step=10",
        "optimizer.lr=1e-5,1e-4,0.02",
        "run_dir=sweep",
    ]
    for trials in (3, 1):
        output = submit(start, *words, "launcher.parallel=2").output
        job = re.search(rf"Submitted job (\d+), an array of {trials}", output)[1]
        assert "ArrayTaskThrottle=2" in ask("scontrol", "show", "job", job)
        wait_for(lambda: not ask("squeue", "--noheader"), explain=logs)
    assert "saved 100 of 180 steps" in submit(start, *words).output
    assert_same_run("sweep/optimizer.lr-0.02", unbroken(1))


@pytest.mark.lengthy
@pytest.mark.parametrize("event", ["time limit", "preemption"])
def test_one_job_runs_trials_on_all_of_its_nodes_and_requeues(inject, unbroken, event):
    notes = inject(**DAWDLE)
    sweep = ["-m", "seed=0,1,2", f"task._target_={Telling.__module__}.Telling", "run_dir=sweep"]
    job = sbatch(*TWO_NODES, *sweep, "launcher.parallel=2")
    wait_for(
        lambda: len({note["pid"] for note in read_notes(notes, "dawdling")}) == 2, explain=logs
    )
    dawdlers = {note["pid"] for note in read_notes(notes, "dawdling")}
    assert {n["node"] for n in read_notes(notes, "where") if n["pid"] in dawdlers} == {"n1", "n2"}
    if event == "preemption":
        sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    else:
        ask("scancel", "--batch", "--signal=USR1", job)
    hurry_once_requeued(job, notes)
    assert ended(job)["JobState"] == "COMPLETED", logs()
    assert logs().count("interrupted at step") == 2 and logs().count("finished at step 60") == 3
    assert_same_run("sweep/seed-0", unbroken(1))
    assert not list(Path().glob(".slurm-*"))


@pytest.mark.lengthy
@pytest.mark.parametrize(
    "gpus", ["--gpus-per-node=2", "--gres=gpu:2", "--gpus-per-task=1 --ntasks-per-node=2"]
)
def test_in_an_allocation_each_trial_sees_only_its_own_gpu(start, gpus):
    """The made-up GPUs cannot train, so each trial is refused, once it has said what it sees."""
    Path("sitecustomize.py").write_text(SAYS_ITS_GPU)
    words = [*TRAIN, *TINY, "-m", "seed=range(4)", "trainer.device=cuda", "launcher.parallel=auto"]
    path = {"PYTHONPATH": f"{Path.cwd()}:{ROOT}"}
    done = start("salloc", "--nodes=2", *gpus.split(), *words, env=path).ends(1)
    assert "Up to 4 trials at once on 2 nodes" in done.output
    assert sorted(path.name for path in Path().glob("saw-*")) == [
        f"saw-{node}-{gpu}" for node in ("n1", "n2") for gpu in (0, 1)
    ]


SAYS_ITS_GPU = """
import os, sys

def audit(event, arguments):
    if event == "os.putenv" and arguments[0] == b"CUDA_VISIBLE_DEVICES":
        open(f"saw-{os.environ['SLURMD_NODENAME']}-{arguments[1].decode()}", "w").close()

sys.addaudithook(audit)
"""
