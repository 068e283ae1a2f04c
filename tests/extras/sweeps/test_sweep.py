import csv
import os
import re
import signal
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from instep import load_run
from instep.extras.sweeps.composing import TrialConfigs
from instep.runner.config import checks
from instep.runner.config.composing import Composer, parse
from tests import ROOT, kit
from tests.helpers import TINY, TRAIN, assert_same_run, contents, fit_tiny, read_terminal, summary

pytestmark = pytest.mark.slow

COMPARE = (sys.executable, ROOT / "scripts" / "compare.py")


class Fragile(kit.Scripted):
    def __init__(self, model, trouble="none"):
        super().__init__(model)
        self.trouble = trouble

    def loss(self, batch):
        if self.trouble == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.trouble == "slow":
            kit.dawdle("slow trial", int(self.steps_done))
        return super().loss(batch)


def table(folder="sweep"):
    with Path(folder, "summary.csv").open() as file:
        return list(csv.DictReader(file))


def test_every_combination_gets_its_ranks_folder_and_wandb_run(start, unbroken):
    words = [
        "-m",
        "optimizer.lr=1e-5,0.02",
        "seed=0,1",
        "trainer.gpus=2",
        "logger=wandb",
        "run_dir=sweep",
    ]
    output = start(*TRAIN, *TINY, *words).ends().output
    rows = table()
    runs = [load_run(f"sweep/{row['trial']}") for row in rows]
    assert [(row["optimizer.lr"], row["seed"]) for row in rows] == [
        ("1e-05", "0"),
        ("1e-05", "1"),
        ("0.02", "0"),
        ("0.02", "1"),
    ]
    assert [float(row["test/loss"]) for row in rows] == [run.metrics["test/loss"] for run in runs]
    assert {run.config.logger.group for run in runs} == {"sweep"}
    assert len({path.name[-12:] for path in Path("sweep").glob("*/wandb/offline-run-*")}) == 4
    assert_same_run(runs[2].folder, unbroken(2))

    mean, spread = re.search(
        r"\n1 +optimizer.lr=0.02 +([\d.]+) +± ([\d.]+) +2\n2 ", output
    ).groups()
    scores = [run.metrics["val/loss"] for run in runs[2:]]
    assert float(mean) == pytest.approx(statistics.mean(scores), rel=1e-3)
    assert float(spread) == pytest.approx(statistics.stdev(scores), rel=0.05)

    header = start(*COMPARE, "sweep").ends().output.splitlines()[0].split()
    assert header[:5] == ["run", "seed", "optimizer.lr", "status", "step"] and "test/loss" in header
    assert Image.open("compare.png").width > 500


@pytest.mark.lengthy
def test_a_failed_trial_ctrl_c_and_the_same_command_again(start, unbroken):
    words = [
        *TRAIN,
        *TINY,
        f"task._target_={__name__}.Fragile",
        "-m",
        "+task.trouble=none,crash,slow,other",
        "run_dir=sweep",
    ]
    sweep = start(*words, fault={"what": "slow trial", "step": 15})
    sweep.wait_for_note("dawdling")
    os.killpg(sweep.process.pid, signal.SIGINT)
    assert "Continue it with" in sweep.ends(130).output
    assert [row["status"] for row in table()] == ["finished", "failed", "interrupted", "waiting"]

    finished = contents("sweep/task.trouble-none")
    again = start(*words).ends(1)
    assert [row["status"] for row in table()] == ["finished", "failed", "finished", "finished"]
    assert "SIGKILL" in table()[1]["error"] and "1 of the trials failed" in again.output
    assert contents("sweep/task.trouble-none") == finished and "Resuming at step" in again.output
    assert_same_run("sweep/task.trouble-slow", unbroken(1))


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("optimizer.lr=0.1,-1", "In the trial optimizer.lr=-1"),
        ("optimizer.lr=-1", "Error: optimizer.lr"),
        ("data.batch_size=16,999", "In the trial data.batch_size=999"),
        ("seed=range(1000000)", "over 1000 trials"),
    ],
)
def test_every_combination_is_checked_before_the_first_starts(start, override, named):
    assert named in start(*TRAIN, *TINY, "-m", override).ends(2).output
    assert not Path("runs").exists()


@pytest.mark.lengthy
def test_optuna_searches_on_the_validation_metric_and_resumes(start):
    from omegaconf import OmegaConf

    search = [
        "sweep=optuna",
        "optimizer.lr=tag(log, interval(1e-5, 0.1))",
        "hydra.sweeper.n_trials=2",
        "+early_stop=accuracy",
    ]
    start(*TRAIN, *TINY, *search, "run_dir=sweep").ends()
    scores = {float(row["optimizer.lr"]): float(row["val/accuracy"]) for row in table()}
    found = OmegaConf.load("sweep/optimization_results.yaml")
    assert len(scores) == 2 and scores[
        found.best_params["optimizer.lr"]
    ] == found.best_value == max(scores.values())
    again = start(*TRAIN, *TINY, *search, "run_dir=sweep", "launcher.parallel=2").ends()
    assert again.output.count("Nothing to train in 1") == 2 and len(table()) == 2


def test_a_comparison_that_is_too_wide_is_turned_on_its_side():
    from instep.extras.sweeps.comparing.listing import listing
    from instep.extras.sweeps.comparing.runs import find

    runs = [fit_tiny(name, "debug=fast", f"seed={seed}").folder for seed, name in enumerate("ab")]
    wide, turned = (listing(find(runs)[0], width).splitlines() for width in (999, 60))
    assert wide[0].split()[:2] == ["run", "seed"] and len(wide) == 4
    assert [turned[0].split(), turned[2].split()] == [["run", "a", "b"], ["seed", "0", "1"]]


@pytest.mark.thorough
def test_compare_reads_live_and_killed_runs(start, tiny):
    fit_tiny("done", "optimizer.lr=0.01")
    live = tiny(fault={"what": "sleep", "step": 15})
    live.wait_for_note("fault")
    assert re.search(
        r"\nrun +0.02 +running +14 +10 +0\.\d", start(*COMPARE, "done", "run").ends().output
    )
    live.kill()
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 16, "tra')
    assert re.search(r"\nrun +0.02 +killed +14", start(*COMPARE, "done", "run").ends().output)
    assert (
        summary("done")["status"] == "finished"
        and "neither a run" in start(*COMPARE, "nowhere").ends(2).output
    )


def test_trials_that_share_a_base_are_what_hydra_composes_for_each(monkeypatch):
    monkeypatch.setenv("WANDB_PROJECT", "from-outside")
    composer, sweep = Composer(), Path("sweep")
    trials = [
        ["model=mlp", "model.hidden=3", "+optimizer.eps=0.1", "~data.augment"],
        ["model.hidden=4", "model=mlp", "logger.project=mine", "+vars.x=1", "seed=${vars.x}"],
        ["model=mlp"],
        ["model=mlp", "seed=${hydra:job.num}", "logger.name=${hydra:runtime.choices.model}"],
        ["model=mlp", "logger.name=${hydra:runtime.output_dir}", "optimizer={lr:0.5}"],
        ["+early_stop=loss", "early_stop.patience=9", "callbacks=[histograms]"],
    ]
    configs = TrialConfigs(composer, sweep)
    for number, words in enumerate(trials):
        ours = checks.checked(configs.compose(parse(words), number))
        whole = composer.for_job(Composer().with_hydra(parse(words)), number)
        assert ours == checks.checked(whole)


def test_a_large_sweep_shows_its_progress_and_starts_nothing_if_the_last_trial_is_wrong(start):
    ours, theirs = os.openpty()
    on_terminal = f"import os, runpy, sys; os.dup2(os.open({os.ttyname(theirs)!r}, os.O_WRONLY), 1)"
    words = [TRAIN[1], "-m", *TINY, "run_dir=sweep", "optimizer.lr=1,2,-1", "seed=range(10)"]
    script = f"{on_terminal}; sys.argv = {words}; sys.path.insert(0, {str(ROOT / 'src')!r})"
    command = start(
        sys.executable, "-c", f"{script}; runpy.run_path(sys.argv[0], None, '__main__')"
    )
    with ThreadPoolExecutor(1) as pool:
        shown = pool.submit(read_terminal, ours)
        try:
            assert "In the trial optimizer.lr=-1" in command.ends(2).output
        finally:
            os.close(theirs)
    assert b"Checking all 30 trials" in shown.result() and b"20/30" in shown.result()
    assert not Path("sweep").exists()
