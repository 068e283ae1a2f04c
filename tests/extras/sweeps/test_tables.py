"""scripts/compare.py, on runs whose scores the tests choose."""

import json
import math
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from omegaconf import OmegaConf
from scipy import stats

from instep import Refused, load_config
from instep.extras.sweeps.comparing import bands, grouping, runs, significance
from instep.extras.sweeps.comparing.command import compare, diff
from instep.runner import config as configs
from instep.utils.files import read_csv
from tests import ROOT
from tests.extras.sweeps.test_sweep import COMPARE
from tests.helpers import TINY, TRAIN, fit_tiny
from tests.project.test_docs import NO_GPU, checkout, commands, follow  # noqa: F401

CLASSIFY = "${pkg:tasks.classify.Classify}"


@cache
def usual_config():
    return configs.resolve(load_config())


def made_up(name, seed, test, val=1.0, status="finished", keys=None, history=()):
    config = configs.as_node(usual_config())
    for key, value in {"seed": seed, **(keys or {})}.items():
        OmegaConf.update(config, key, value, force_add=True)
    folder = Path("runs", f"{name}-{seed}")
    folder.mkdir(parents=True)
    configs.write(folder / "config.yaml", configs.resolve(config))
    best = {"step": 1, "value": val, "monitor": "val/loss", "mode": "min"}
    metrics = {"val/loss": val, "test/accuracy": test}
    summary = {"status": status, "step": 1, "best": best, "metrics": metrics}
    (folder / "summary.json").write_text(json.dumps(summary))
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in history))


def table(*paths, file="table.csv", **options):
    folders = list(map(Path, paths or ["runs"]))
    compare(folders, Path("curves.png"), 200, ["test/accuracy"], file=Path(file), **options)
    return read_csv(Path(file)) if file.endswith(".csv") else Path(file).read_text()


@pytest.fixture(autouse=True)
def _no_picture(monkeypatch):
    monkeypatch.setattr(bands, "draw", lambda *_: None)


def test_runs_are_paired_by_seed_and_the_p_values_are_corrected():
    scores = {
        CLASSIFY: [0.70, 0.80, 0.60, 0.90],
        "mine.A": [0.72, 0.83, 0.61, 0.92],
        "mine.B": [0.71, 0.78, 0.63, 0.90],
    }
    for number, (target, values) in enumerate(scores.items()):
        for seed, value in enumerate(values):  # the folders' order is not that of the seeds
            made_up(f"{number}{seed * number % 3}", seed, value, keys={"task._target_": target})
    baseline, *others = rows = table(baseline=["task=classify"])
    assert list(baseline) == [
        "task",
        "metric",
        "n",
        "mean",
        "std",
        "difference",
        "low",
        "high",
        "p",
    ]
    assert [row["task"] for row in rows] == ["classify", "mine.A", "mine.B"]
    assert baseline["difference"] == baseline["p"] == ""
    for row, values, tests_left in zip(others, list(scores.values())[1:], (2, 1), strict=True):
        gaps = np.subtract(values, scores[CLASSIFY])
        error = gaps.std(ddof=1) / 2
        reach, p = 3.182446 * error, 2 * stats.t.sf(gaps.mean() / error, 3)  # from a table of t
        expected = [4, np.mean(values), np.std(values, ddof=1), gaps.mean()]
        expected += [gaps.mean() - reach, gaps.mean() + reach, tests_left * p]
        assert [float(cell) for cell in list(row.values())[2:]] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("seeds", [3, 10])
def test_the_intervals_cover_at_their_rate_and_false_findings_stay_rare(seeds):
    dice, rounds = np.random.default_rng(0), 600
    covered = false_findings = uncorrected = 0
    for _ in range(rounds):
        luck = dice.normal(0, 3, seeds)  # which a seed brings to every method
        baseline, *equals = luck + dice.normal(0, 1, (4, seeds))
        found = [significance.paired(each + 0.5, baseline) for each in equals]
        covered += sum(each.low < 0.5 < each.high for each in found)
        p_values = [significance.paired(each, baseline).p for each in equals]
        false_findings += min(significance.holm(p_values)) < 0.05
        uncorrected += min(p_values) < 0.05
    assert covered / (3 * rounds) == pytest.approx(0.95, abs=0.02)
    assert false_findings / rounds < 0.07 < uncorrected / rounds


def test_holms_correction_never_lets_a_larger_p_overtake_a_smaller():
    assert significance.holm([0.04, 0.01, 0.03, 0.9]) == pytest.approx([0.09, 0.04, 0.09, 0.9])


def test_the_rate_is_chosen_by_validation_and_not_by_one_lucky_seed(capsys):
    by_rate = {0.1: (0.5, 0.6), 0.2: (0.7, 0.9), 0.3: (0.1, 0.99)}  # val/loss and test/accuracy
    for target in (CLASSIFY, "mine.A"):
        for rate, (val, test) in by_rate.items():
            for seed in range(3):
                val = 0.2 if (target, rate) == ("mine.A", 0.2) else val
                status = "failed" if rate == 0.3 and seed else "finished"
                keys = {"task._target_": target, "optimizer.lr": rate}
                made_up(
                    f"{len(target)}-{rate}", seed, test + seed**2 * rate / 100, val, status, keys
                )
    rows = table(baseline=["task=Classify"], best_over=["optimizer.lr"])
    assert [(row["task"], row["optimizer.lr"]) for row in rows] == [
        ("classify", "0.1"),
        ("mine.A", "0.2"),
    ]
    assert float(rows[1]["difference"]) == pytest.approx(0.3, abs=0.01)
    said = capsys.readouterr().err
    assert "Unfinished, and left out (4)" in said and "0.1 is at an end of the range" in said

    # Without the choice, each rate has the baseline of that rate.
    gaps = [row["difference"] for row in table(baseline=["task=classify"])[3:]]
    assert gaps == ["0.0"] * 3
    assert (
        table(baseline=["task=classify", "optimizer.lr=1e-1"])[4]["difference"]
        == rows[1]["difference"]
    )


def test_what_is_missing_unfinished_or_double_is_named_and_never_counted(capsys):
    for seed in range(4):
        made_up(
            "base", seed, seed / 10, keys={"trainer.gpus": 1 + seed % 2, "init_from": f"pre-{seed}"}
        )
    for seed, (test, status) in enumerate(
        [(0.3, "finished"), (None, "finished"), (0.9, "running")]
    ):
        made_up(
            "new", seed, test, status=status, keys={"optimizer.lr": 1, "init_from": f"pre-{seed}"}
        )
    shutil.copytree("runs/base-3", "runs/copy")
    base, new = table(baseline=["optimizer.lr=0.001"])
    assert (base["n"], new["n"], new["difference"], new["p"]) == ("4", "1", "0.3", "")
    said = capsys.readouterr().err
    for words in (
        "optimizer.lr=1 seed=3",
        "new-2: killed",
        "finite test/accuracy",
        "copy",
        "one pair",
    ):
        assert words in said
    assert "differ in trainer.gpus" in said


def test_one_config_in_two_folders_is_two_settings():
    for name in ("before", "after"):
        for seed in range(2):
            made_up("run", seed, seed + len(name))
        Path("runs").rename(name)
    rows = table("before", "after", baseline=["folder=before"])
    assert [(row["folder"], row["difference"]) for row in rows] == [
        ("before", ""),
        ("after", "-1.0"),
    ]


NASTY = ["=1+1", r"a_b & 100% \input{x} $#^~", "[x] | *y* <b>--\nz", -1]


def test_users_text_stays_text():
    for number, text in enumerate(NASTY):
        made_up(number, 0, 0.5, keys={"model.na_me": text})
    assert [row["model.na_me"] for row in table()] == list(map(str, NASTY))
    assert re.findall(r"(?m)^(?:'=|-1)", Path("table.csv").read_text()) == ["'=", "-1"]
    markdown = table(file="table.md").splitlines()
    assert {len(re.findall(r"(?<!\\)\|", line)) for line in markdown[:6]} == {4}
    assert r"\[x\] \| \*y\* \<b\>-- z" in markdown[4]
    latex = table(file="table.tex")
    assert r"a\_b \& 100\% \textbackslash{}input\{x\} \$\#" in latex and "\n{[}x]" in latex
    if shutil.which("pdflatex"):
        head = r"\documentclass{article}\usepackage{booktabs}"
        Path("page.tex").write_text(head + r"\begin{document}\input{table}\end{document}")
        subprocess.run(["pdflatex", "-halt-on-error", "page"], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"baseline": ["task=other"]}, "fits none"),
        ({"baseline": ["task=classify"]}, "fits all"),
        ({"baseline": ["classify"]}, "KEY=VALUE"),
        ({"best_over": ["lr"]}, "do not differ"),
        ({"file": "table.xlsx"}, ".csv or .md or .tex"),
    ],
)
def test_a_table_that_cannot_be_made_is_refused(options, named):
    for rate in (1, 2):
        made_up(rate, 0, 0.5, keys={"optimizer.lr": rate})
    with pytest.raises(Refused, match=named):
        table(**options)


def test_a_band_is_the_mean_and_the_spread_at_the_steps_that_all_runs_have():
    for seed, losses in enumerate([[1, 2, 9], [3, 2]]):
        made_up(
            "a", seed, 0.5, history=[{"step": n, "val/loss": v} for n, v in enumerate(losses, 1)]
        )
    (setting,), _ = grouping.group(runs.find([Path("runs")])[0])
    steps, mean, spread = bands.bands_of(setting)["val/loss"]
    assert (steps, list(mean), list(spread)) == ([1, 2], [2, 2], [math.sqrt(2), 0])


OWN = """
from tests import kit

def points():
    return kit.Points(211, seed=int(open("data_seed").read()), noisy=True)

class Task(kit.Scripted):
    pass
"""


@pytest.mark.thorough
def test_other_code_and_other_data_are_named_and_diff_shows_where(start, capsys):
    Path("own.py").write_text(OWN)
    Path("data_seed").write_text("0")
    own = ["task._target_=own.Task", "~data.train", "+data.train._target_=own.points"]
    start(*TRAIN, *TINY, *own, "-m", "seed=0,1", "run_dir=sweep").ends()
    assert "different" not in start(*COMPARE, "sweep").ends().output
    Path("own.py").write_text(OWN.replace("pass", "extra = 1"))
    Path("data_seed").write_text("1")
    start(*TRAIN, *TINY, *own, "seed=2", "run_dir=late").ends()
    said = start(*COMPARE, "sweep", "late", "--metric", "test/loss").ends().output
    assert "different code" in said and "modules/own.py" in said and "different data" in said

    said = start(*COMPARE, "--diff", "sweep/seed-0", "late").ends().output
    for words in ("seed: 0 -> 2", "-    pass\n  +    extra = 1", "content: ", "differs is 4."):
        assert words in said


def test_diff_names_the_first_step_that_differs(capsys):
    fit_tiny("a", "trainer.max_steps=20", "schedule=constant")
    fit_tiny("b", "trainer.max_steps=9", "schedule=constant")
    fit_tiny("b", "trainer.max_steps=20", "schedule=constant", "optimizer.lr=0.1")
    capsys.readouterr()
    diff([Path("a"), Path("b")])
    said = capsys.readouterr().out
    assert "The first step that differs is 10. Step 8 is still the same." in said
    assert "optimizer.lr: 0.02 -> 0.1" in said and said.count(": the same") == 3


@pytest.mark.thorough
def test_the_way_from_an_idea_to_a_table_works(start, checkout):
    """With fewer seeds and epochs."""
    guide = ROOT / "docs/paper.md"
    follow(guide)
    for words in commands(guide):
        short = ["seed=0,1", "trainer.max_epochs=1"] if "-m" in words else []
        kept = [word for word in words[1:] if not word.startswith("seed=")]
        start(sys.executable, *kept, *short, env=NO_GPU).ends()
    latex = Path("sam.tex").read_text()
    assert re.search(r"\nsam & [\d.]+ & \$2\$ & .* & \$\[.*\]\$ & \$.*\$ \\\\", latex)
    assert re.search(r"task & .*", latex)[0] in guide.read_text()
