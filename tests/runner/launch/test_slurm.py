"""On a real SLURM: a private one with two nodes."""

import json
import os
import pty
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from scripts import local_slurm
from tests import ROOT, curve
from tests.helpers import TINY, assert_same_run, checkpoint, fit_tiny, read_notes, summary, wait_for
from tests.project.test_docs import commands, needs_slurm
from tests.runner.config import test_secrets as secrets
from tests.runner.jobs.test_kept_code import assert_only_the_first_version_ran, write_own_task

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
    timed = ["run_dir=runs/${now:%H-%M-%S}", "+vars.day=${now:%S}"]
    job = sbatch(*TWO_NODES, "logger=wandb", f"+vars.text='{text}'", *timed)
    dawdling(notes)
    ask("scancel", "--batch", "--signal=USR1", job)  # what --signal=B:USR1@120 sends
    hurry_once_requeued(job, notes)
    assert ended(job)["JobState"] == "COMPLETED", logs()
    (folder,) = Path("runs").iterdir()
    assert_same_run(folder, unbroken(2))
    assert checkpoint(folder)["config"]["vars"]["text"] == text
    assert "Interrupted by SIGUSR1" in logs() and "Resuming at step" in logs()
    assert "have changed" not in logs()
    ids = [path.name.rpartition("-")[2] for path in folder.glob("wandb/offline-run-*")]
    assert ids == [json.loads((folder / "run.json").read_text())["id"]] * 2


@pytest.mark.thorough
def test_slurm_itself_warns_of_a_real_time_limit(inject, unbroken):
    """It looks at the limits only twice a minute, so the warning comes after 20 to 50 s."""
    notes = inject(**DAWDLE | {"seconds": 3})
    job = sbatch("--time=2", "--signal=B:USR1@70", *TWO_NODES, "run_dir=run")
    hurry_once_requeued(job, notes)
    assert ended(job)["JobState"] == "COMPLETED", logs()
    assert "Interrupted by SIGUSR1" in logs() and "Resuming at step" in logs()
    assert_same_run("run", unbroken(2))


@pytest.mark.lengthy
def test_a_requeued_job_runs_the_code_of_its_first_start(inject):
    notes = inject(**DAWDLE)
    Path("edited").touch()  # so the task does not fail
    job = sbatch("--gpus-per-node=1", "slurm/single_node.sh", *write_own_task())
    dawdling(notes, ranks=1)
    for file in (Path("mine/own.py"), Path("mine/task/own.yaml")):
        file.write_text(file.read_text().replace("first", "second"))
    Path("src/engine/loop.py").write_text("half an edit")
    ask("scancel", "--batch", "--signal=USR1", job)
    hurry_once_requeued(job, notes)
    assert ended(job)["JobState"] == "COMPLETED", logs()
    assert_only_the_first_version_ran(read_notes(notes, "built"))
    assert list(Path().glob(".slurm-*")) == []


@pytest.mark.lengthy
def test_a_submitted_job_gets_its_secrets_and_its_folder_holds_none(monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", secrets.EXPORTED)
    script = Path("slurm/multinode.sh")
    script.write_text(
        script.read_text().replace("# module load cuda", f"export HF_TOKEN={secrets.IN_SCRIPT}")
    )
    words = curve.overrides(*secrets.WORDS, "launcher=slurm", "run_dir=run", model=secrets.gated)
    ask(sys.executable, "src/train.py", *TINY[:2], *words, "trainer.nodes=1", "trainer.gpus=1")
    assert ended(Path("run/slurm-job.txt").read_text())["JobState"] == "COMPLETED", logs()
    assert secrets.files_with([secrets.TYPED, secrets.EXPORTED, secrets.IN_SCRIPT], "run") == []


@pytest.mark.thorough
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


@pytest.mark.thorough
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


@pytest.mark.thorough
@pytest.mark.parametrize("what", ["raise", "kill"])
def test_a_crash_or_a_dead_node_fails_the_job_promptly_and_does_not_requeue(inject, what):
    notes = inject(what=what, rank=1, step=15)
    job = sbatch(*TWO_NODES, "run_dir=run")
    wait_for(lambda: read_notes(notes, "fault"), explain=logs)
    wait_for(lambda: facts(job)["JobState"] == "FAILED", 20, logs)
    assert facts(job)["Restarts"] == "0" and summary("run")["status"] == "failed", logs()
    assert logs().count("ValueError: the task's own mistake") == (what == "raise")


@pytest.mark.lengthy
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


# Each task prints its GPUs, its rank as the project sees it, and where rank 0 listens.
TELL = """
import bootstrap, importlib, os
found = importlib.import_module(f"{bootstrap.adopt()}.runner.launch.rank_info").find_rank_info()
rank, size = (found.rank, found.world_size) if found else (None, None)
gpus = len(os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(",", " ").split())
print(f"task {rank} of {size} sees {gpus} GPUs; {os.environ.get('MASTER_ADDR')}")
"""
SHAPES = {  # sbatch's flags: the tasks, and the GPUs that each one sees
    "": (16, 8),
    "-N1 --ntasks-per-node=1 -c 32": (8, 8),
    "--exclusive --gpus-per-node=2": (4, 2),
    "--gpus-per-node=2 --hint=nomultithread --ntasks-per-node=2 -c4": (4, 2),
    "--gpus-per-node=1 --export=NONE": (2, 1),
}
OWN_SHAPES = {  # the same for own_flags.sh
    "--gres=gpu:3 -c 8": (3, 3),
    "-N2 --gres=gpu:a100:2 --mincpus=8": (4, 2),
    "-N2 --gres=gpu:2 --exclusive": (4, 2),
    "-N2 --gpus-per-task=1 --ntasks-per-node=2 -c4": (4, 2),
    "-N1 --gpus=2 --cpus-per-gpu=4": (2, 2),
    "-N2 --gpus-per-node=a100:2 --mincpus=8": (4, 2),
    "-N2 --ntasks-per-node=3": (6, 0),
}


def tasks_of(job):
    assert ended(job)["JobState"] == "COMPLETED", logs()
    found = re.findall(
        r"task (\w+) of (\w+) sees (\d+) GPUs;", Path(f"slurm-{job}.out").read_text()
    )
    return sorted((int(rank), int(size), int(gpus)) for rank, size, gpus in found)


@pytest.mark.thorough
def test_the_script_starts_a_task_for_each_gpu_that_was_asked_for():
    Path("src/train.py").write_text(TELL)
    Path(".venv").symlink_to(sys.prefix)  # for the job that inherits no PATH
    jobs = {flags: sbatch(*flags.split(), "slurm/multinode.sh") for flags in SHAPES}
    jobs |= {flags: sbatch(*flags.split(), "slurm/own_flags.sh") for flags in OWN_SHAPES}
    for flags, (tasks, gpus) in (SHAPES | OWN_SHAPES).items():
        assert tasks_of(jobs[flags]) == [(rank, tasks, gpus) for rank in range(tasks)], flags


@pytest.mark.thorough
def test_a_job_with_too_few_cpus_is_refused_with_the_flags_that_help():
    job = sbatch("--mincpus=1", "--hint=nomultithread", "slurm/multinode.sh")
    assert ended(job)["ExitCode"] == "2:0" and "--ntasks-per-node=8 --cpus-per-task=4" in logs()


@pytest.mark.thorough
def test_from_an_interactive_shell_jobs_have_ranks_and_a_plain_command_has_none():
    Path("src/train.py").write_text(TELL)
    Path("own.sh").write_text("#!/bin/sh\npython src/train.py > alone\nsrun python src/train.py")
    script = """python src/train.py > in-shell
        sbatch --parsable --gpus-per-node=1 slurm/multinode.sh > ours
        sbatch --parsable --nodes=2 --ntasks=2 own.sh > own; true"""
    ours, theirs = pty.openpty()
    with open(ours), open(theirs) as terminal:  # noqa: PTH123
        shell = [
            "srun",
            "--pty",
            "--ntasks=2",
            "sh",
            "-c",
            f'[ "$SLURM_PROCID" = 1 ] && exit; {script}',
        ]
        subprocess.run(shell, stdin=terminal, stdout=terminal, check=True)
    assert tasks_of(Path("ours").read_text().strip()) == [(0, 2, 1), (1, 2, 1)]
    assert tasks_of(Path("own").read_text().strip()) == [(0, 2, 0), (1, 2, 0)]
    assert all("task None" in Path(name).read_text() for name in ("in-shell", "alone"))


@pytest.fixture
def private_nodes(monkeypatch):
    """PrivateData=nodes does not bind root, so this scontrol answers as it does to others."""
    Path("bin").mkdir()
    denial = '[ "$2" = node ] && { echo "Access/permission denied" >&2; exit 1; }'
    Path("bin/scontrol").write_text(f'#!/bin/sh\n{denial}\nexec {shutil.which("scontrol")} "$@"\n')
    Path("bin/scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()), prepend=os.pathsep)


@pytest.mark.thorough
def test_the_address_is_found_without_scontrol_and_an_exported_one_is_kept_if_it_can_work(
    private_nodes, monkeypatch
):
    Path("src/train.py").write_text(TELL)
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.7")
    one, two = (sbatch(f"-N{n}", "--gpus-per-node=1", "slurm/multinode.sh") for n in (1, 2))
    assert len(tasks_of(one)) == 1 and "; 127.0.0.7" in Path(f"slurm-{one}.out").read_text()
    assert len(tasks_of(two)) == 2 and logs().count(f"; {socket.gethostname()}") == 2
    assert logs().count("MASTER_ADDR=127.0.0.7 does not lead") == 1


@pytest.mark.lengthy
def test_a_job_restarts_after_a_death_and_gives_up_at_the_second_in_one_step(inject, unbroken):
    dies = {"what": "kill", "rank": 1, "step": 25}
    inject(**{"in turn": [dies]})
    healed = sbatch(*TWO_NODES, "launcher.restarts=1", "run_dir=at/${now:%H-%M-%S}")
    inject(**dies)
    doomed = sbatch(*TWO_NODES, "launcher.restarts=5")
    assert (ended(healed)["JobState"], ended(doomed)["JobState"]) == ("COMPLETED", "FAILED"), logs()
    (folder,) = Path("at").iterdir()
    assert_same_run(folder, unbroken(2))
    assert len(list(Path("runs").iterdir())) == 1 and "failed twice at step 25" in logs()
    assert logs().count("Resuming at step 21") == logs().count("Starting the run again") == 2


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


@pytest.mark.thorough
def test_a_submitted_job_runs_its_snapshot_with_the_sites_options(
    start, inject, unbroken, monkeypatch
):
    inject()
    unbroken(2)
    # Like NONE, but the job needs the tests' modules, and the same kernels as the unbroken run.
    monkeypatch.setenv("SBATCH_EXPORT", "PYTHONPATH,ATEN_CPU_CAPABILITY")
    Path("conf/local/default.yaml").write_text(
        "# @package _global_\nlauncher:\n  partition: urgent\n"
    )
    words = [
        "trainer.nodes=2",
        "launcher.time=90m",
        "launcher.options=['--hold','--gres=gpu:a100:1']",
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


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("options", "exported", "gpus"),
    [
        ([], {}, "gpu:2"),
        (["trainer.device=cpu"], {}, None),
        (["launcher.gpu_type=a100"], {}, "gpu:a100:2"),
        (["launcher.options=['--hold','--gres=gpu:a100:2']"], {}, "gpu:a100:2"),
        (["launcher.options=['--hold','--gpus-per-task=1']"], {}, "gpu:1"),
        ([], {"SBATCH_GRES": "gpu:a100:2"}, "gpu:a100:2"),
    ],
)
def test_the_launcher_asks_for_gpus_only_once(options, exported, gpus, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | exported)
    held = ["launcher=slurm", "launcher.options=['--hold']", "launcher.rehearse=false"]
    fit_tiny("run", *held, "trainer.gpus=2", "trainer.device=auto", *options)
    shown = ask("scontrol", "show", "job", Path("run/slurm-job.txt").read_text())
    asked = re.findall(r"gpu[:=][\w:]+", " ".join(re.findall(r"TresPer\w+=(\S+)", shown)))
    assert [each.replace("=", ":") for each in asked] == [gpus] * bool(gpus)


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("launcher.partition=nope", "invalid partition"),
        ("checkpoint.monitor=val/nope", "does not report"),
    ],
)
def test_a_bad_submission_is_refused_on_the_login_node(override, named):
    from instep import Refused

    with pytest.raises(Refused, match=named):
        fit_tiny("runs/a", "launcher=slurm", override)
    assert not Path("runs").exists() and not ask("squeue", "--noheader")


@pytest.mark.thorough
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
