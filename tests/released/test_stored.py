"""Folders that a release wrote still open. tests/stored/ must never be regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from instep import evaluate, fit, load_config, load_run
from tests import ROOT
from tests.helpers import TRAIN, scores_on, summary

pytestmark = pytest.mark.slow

STORED = ROOT / "tests" / "stored"


def test_a_stored_run_of_format_1_opens_and_resumes(capsys):
    shutil.copytree(STORED / "format_1", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    stored = load_run("run")
    assert stored.status == "interrupted"
    batches = [(stored.model(inputs), labels) for inputs, labels in stored.batches("val")]
    loss = torch.nn.functional.cross_entropy(*map(torch.cat, zip(*batches, strict=True)))
    assert loss.item() == pytest.approx(summary("run")["best"]["value"], rel=1e-4)
    assert evaluate("run", ["split=val"]).metrics["val/loss"] == pytest.approx(
        summary("run")["best"]["value"], rel=1e-4
    )
    run = fit(load_config(["resume=run", "trainer.max_time=null"]))
    assert run.metrics["test/loss"] == pytest.approx(expected["test/loss"], rel=1e-3)
    assert [line["step"] for line in run.history] == expected["steps"]
    changes = capsys.readouterr().err.splitlines()[1:]  # a project may lack the run's extra
    assert [line for line in changes if "-> false" not in line] == [
        "  trainer.max_time: 0.001s -> null"
    ]


def test_a_stored_run_of_format_1_takes_the_keys_that_came_later():
    shutil.copytree(STORED / "format_1", "run")
    later = ["data.skip_unreadable=1", "checkpoint.keep_every=5"]
    run = fit(load_config(["resume=run", "trainer.max_time=null", *later]))
    expected = json.loads(Path("run/expected.json").read_text())
    assert run.metrics["test/loss"] == pytest.approx(expected["test/loss"], rel=1e-3)


def test_a_stored_run_of_format_1_with_two_phases_ends_as_its_unbroken_twin_did():
    if not (ROOT / "conf/experiment/gan.yaml").exists():
        pytest.skip("this project has left the example out")
    shutil.copytree(STORED / "format_1_two_phases", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    assert load_run("run").model(torch.zeros(1, 2)).shape == (1, 1, 28, 28)
    run = fit(load_config(["resume=run", "trainer.max_time=null"]))
    assert run.metrics == pytest.approx(expected["metrics"], rel=1e-5)
    assert run.history == [pytest.approx(line, rel=1e-5) for line in expected["history"]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stored_run_with_shards_of_format_2_opens_and_resumes(start, ranks):
    shutil.copytree(STORED / "format_2", "run")
    expected = json.loads(Path("run/expected.json").read_text())
    assert torch.load("run/checkpoints/last.pt", weights_only=True)["format"] == 2
    sums = {name: w.sum().item() for name, w in load_run("run").model.state_dict().items()}
    assert sums == pytest.approx(expected["sums"], rel=1e-5)
    start(*TRAIN, "resume=run", "trainer.max_time=null", f"trainer.gpus={ranks}").ends()
    assert summary("run")["metrics"] == pytest.approx(expected["metrics"], rel=1e-4)
    assert load_run("run").history == [pytest.approx(x, rel=1e-4) for x in expected["history"]]


def test_a_stored_evaluation_of_format_1_opens_and_can_be_repeated():
    shutil.copytree(STORED / "format_1_evaluation", "old")
    old = load_run("old")
    assert (old.status, old.config.split, len(old.predictions)) == ("finished", "val", 503)
    metrics, labels = old.metrics, [row["label"] for row in old.predictions]
    source = STORED / "format_1_sweep" / "optimizer.lr-0.01"
    again = evaluate(source, ["split=val", "trainer.device=cpu", "run_dir=old"])
    assert again.metrics == pytest.approx(scores_on("val", metrics), rel=1e-5)
    assert [row["label"] for row in again.predictions] == labels
