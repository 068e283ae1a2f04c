"""On a real SLURM: a private one with two nodes."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import local_slurm
from tests import ROOT
from tests.helpers import TINY, assert_same_run, checkpoint, read_notes, summary, wait_for
from tests.project.test_docs import commands, needs_slurm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

DAWDLE = {"what": "dawdle", "step": 15, "seconds": 1}
TWO_NODES = ("--gpus-per-node=1", "slurm/multinode.sh", *TINY)


@pytest.fixture(scope="module")
def cluster():
    if missing := local_slurm.missing_programs():
        why = f"SLURM is not installed (no {missing[0]}): apt-get install slurm-wlm munge"
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(why)
    with local_slurm.cluster() as variables:
        yield variables


@pytest.fixture(autouse=True)
def project(cluster, monkeypatch):
    """The test's folder is a project of its own."""
    for name in ("src", "conf", "slurm"):
        shutil.copytree(ROOT / name, name)
    monkeypatch.setenv("SLURM_CONF", cluster["SLURM_CONF"])
    yield
    ask("scancel", "--me")
    wait_for(lambda: not ask("squeue", "--noheader"))


def ask(*words):
    done = subprocess.run(words, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def sbatch(*words):
    return ask("sbatch", "--parsable", *words)


def facts(job):
    return dict(re.findall(r"(\w+)=(\S*)", ask("scontrol", "show", "job", job)))


def logs():
    return "".join(
        path.read_text()
        for pattern in ("slurm-*.out", "**/slurm*.log")
        for path in Path().glob(pattern)
    )


def ended(job):
    def final():
        now = facts(job)
        return now["JobState"] not in ("PENDING", "RUNNING", "COMPLETING") and now

    return wait_for(final, explain=logs)


def dawdling(notes, ranks=2):
    wait_for(
        lambda: len({note["rank"] for note in read_notes(notes, "dawdling")}) == ranks, explain=logs
    )


def hurry_once_requeued(job, notes):
    wait_for(lambda: facts(job)["Restarts"] == "1", explain=logs)
    (notes / "hurry").touch()


def test_the_scripts_are_clean_under_shellcheck():
    if not shutil.which("shellcheck"):
        pytest.skip("shellcheck is not installed")
    assert (
        ask("shellcheck", *map(str, [*ROOT.glob("slurm/*.sh"), *ROOT.glob("scripts/*.sh")])) == ""
    )


def test_before_the_time_limit_the_job_saves_requeues_and_ends_with_the_same_bits(inject, unbroken):
    notes, text = inject(**DAWDLE), """a b, "c" $HOME `id` ; *"""
    job = sbatch(*TWO_NODES, "logger=wandb", f"+vars.text='{text}'")
    dawdling(notes)
    ask("scancel", "--batch", "--signal=USR1", job)  # what --signal=B:USR1@120 sends
    hurry_once_requeued(job, notes)
    assert ended(job)["JobState"] == "COMPLETED", logs()
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, unbroken(2))
    assert checkpoint(folder)["config"]["vars"]["text"] == text
    assert "Interrupted by SIGUSR1" in logs() and "Resuming at step" in logs()
    ids = [path.name.rpartition("-")[2] for path in folder.glob("wandb/offline-run-*")]
    assert ids == [json.loads((folder / "run.json").read_text())["id"]] * 2


def test_a_preempted_job_saves_and_comes_back(inject, unbroken):
    notes = inject(**DAWDLE)
    job = sbatch(*TWO_NODES, "run_dir=run")
    dawdling(notes)
    urgent = sbatch("--partition=urgent", "--nodes=2", "--exclusive", "--wrap=true")
    hurry_once_requeued(job, notes)
    assert ended(urgent)["JobState"] == ended(job)["JobState"] == "COMPLETED", logs()
    assert "Interrupted by SIGTERM" in logs()
    assert facts(job)["PreemptTime"] == "None", "or a later crash would be requeued too"
    assert_same_run("run", unbroken(2))


def test_scancel_saves_and_does_not_requeue(inject):
    notes = inject(**DAWDLE)
    job = sbatch(
        "--gpus-per-node=2", "slurm/single_node.sh", *TINY, "run_dir=run", "data.num_workers=1"
    )
    dawdling(notes)
    ask("scancel", job)
    final = ended(job)
    assert (final["JobState"], final["Restarts"], final["NumNodes"]) == ("CANCELLED", "0", "1")
    assert summary("run")["status"] == "interrupted", logs()
    assert checkpoint("run")["step"] == max(note["step"] for note in read_notes(notes, "seen"))
    assert "Resume with: sbatch --nodes=1" in logs()


@pytest.mark.parametrize("what", ["raise", "kill"])
def test_a_crash_or_a_dead_node_fails_the_job_promptly_and_does_not_requeue(inject, what):
    notes = inject(what=what, rank=1, step=15)
    job = sbatch(*TWO_NODES, "run_dir=run")
    wait_for(lambda: read_notes(notes, "fault"), explain=logs)
    wait_for(lambda: facts(job)["JobState"] == "FAILED", 20, logs)
    assert facts(job)["Restarts"] == "0" and summary("run")["status"] == "failed", logs()
    assert logs().count("ValueError: the task's own mistake") == (what == "raise")


def test_srun_with_a_gpu_for_each_task_gives_the_same_bits(unbroken):
    ask(
        "srun",
        "--nodes=2",
        "--ntasks=2",
        "--gpus-per-task=1",
        sys.executable,
        "src/train.py",
        *TINY,
    )
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, unbroken(2))


def test_two_jobs_share_a_node_and_each_takes_sbatchs_flags():
    check = sbatch(
        "-N2", "--gpus-per-node=2", "slurm/multinode.sh", "--check", "trainer.device=cpu"
    )
    wrong = sbatch("-N1", *TWO_NODES, "trainer.nodes=2")
    assert (ended(check)["JobState"], ended(wrong)["ExitCode"]) == ("COMPLETED", "2:0"), logs()
    assert (
        "All 4 ranks met" in logs()
        and "trainer.nodes=2, but this job was started with 1 nodes" in logs()
    )


@pytest.mark.parametrize(
    ("flags", "tasks"),
    [
        ("", 16),
        ("-N1 --ntasks-per-node=1 -c 32", 8),
        ("-N1 --gres=gpu:3 -c 8", 3),
        ("--gpus-per-node=0 --ntasks-per-node=3", 6),
    ],
)
def test_the_script_starts_a_task_for_each_gpu(flags, tasks):
    Path("src/train.py").write_text("print('a task')")
    assert ended(sbatch(*flags.split(), "slurm/multinode.sh"))["JobState"] == "COMPLETED", logs()
    assert logs().count("a task") == tasks


def submit(start, *words):
    done = start(
        sys.executable,
        "src/train.py",
        *TINY,
        "launcher=slurm",
        *words,
        env={"NOTES": os.environ["NOTES"], "FAULT": os.environ["FAULT"]},
    )
    done.process.wait()
    return done


def test_a_submitted_job_runs_its_snapshot_with_the_sites_options(start, inject, unbroken):
    inject()
    Path("conf/local/default.yaml").write_text(
        "# @package _global_\nlauncher:\n  partition: urgent\n"
    )
    words = [
        "trainer.nodes=2",
        "launcher.time=90m",
        "launcher.options=['--hold']",
        "run_dir='100% mine'",
    ]
    output = submit(start, *words).output
    job = re.search(r"Submitted job (\d+)", output)[1]
    assert "100% mine/slurm.log" in output
    assert [facts(job)[key] for key in ("Partition", "TimeLimit")] == ["urgent", "01:30:00"]
    assert f"Job {job} is already queued" in submit(start, *words).output
    shutil.rmtree("src")
    ask("scontrol", "release", job)
    assert ended(job)["JobState"] == "COMPLETED", logs()
    assert "Finished" in Path("100% mine/slurm.log").read_text()
    assert_same_run("100% mine", unbroken(2))


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("launcher.partition=nope", "invalid partition"),
        ("checkpoint.monitor=val/nope", "does not report"),
    ],
)
def test_a_bad_submission_is_refused_on_the_login_node(override, named):
    from instep import Refused
    from tests.helpers import fit_tiny

    with pytest.raises(Refused, match=named):
        fit_tiny("runs/a", "launcher=slurm", override)
    assert not Path("runs").exists() and not ask("squeue", "--noheader")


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


def test_the_readmes_cluster_commands_work():
    for words in filter(needs_slurm, commands(ROOT / "README.md")):
        small = ["debug=fast", "trainer.device=cpu", "trainer.gpus=1"]
        if words[0] == "sbatch":
            script = next(place for place, word in enumerate(words) if word.endswith(".sh"))
            job = sbatch(*words[1:script], "--gpus-per-node=1", *words[script:], *small)
        else:
            job = re.search(r"job (\d+)", ask(sys.executable, *words[1:], *small))[1]
        assert ended(job)["JobState"] == "COMPLETED", logs()
    assert {summary(folder)["world_size"] for folder in Path("runs").iterdir()} == {2}
