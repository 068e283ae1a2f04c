import json
import os
import shutil
from pathlib import Path

import pytest

from instep import (
    Refused,
    Rows,
    RunFailed,
    evaluate,
    fit,
    load_config,
    load_run,
)
from tests import ROOT, kit
from tests.helpers import CONF, EVAL, contents, fit_tiny, read_notes, scores_on, summary

pytestmark = pytest.mark.slow


def test_the_command_needs_only_the_run_and_gives_its_scores_on_other_ranks(start):
    run = fit(
        load_config(["model=mlp", "trainer.max_steps=5", "logger=none", "trainer.device=cpu"])
    )
    Path("elsewhere").mkdir()
    shutil.copy(run.folder / "checkpoints/best.pt", "elsewhere/model.pt")
    metrics = run.metrics
    shutil.rmtree("runs")
    start(
        *EVAL,
        "ckpt=model.pt",
        "run_dir=out",
        "trainer.gpus=3",
        "trainer.device=cpu",
        cwd=Path("elsewhere").absolute(),
    ).ends()
    expected = scores_on("test", metrics)
    assert summary("elsewhere/out")["metrics"] == pytest.approx(expected, rel=1e-12)
    lines = Path("elsewhere/out/predictions.csv").read_text().splitlines()
    assert len(lines) == 798 and lines[0].startswith("index,label,prediction")


def test_any_split_and_any_checkpoint_can_be_scored():
    run = fit_tiny("run")
    last = evaluate("run/checkpoints/last.pt", ["split=val"])
    assert last.metrics["val/loss"] == run.history[-1]["val/loss"] != run.metrics["val/loss"]
    with pytest.raises(Refused, match="one of train, val, test"):
        evaluate(run, ["split=dev"])


def test_an_evaluation_never_overwrites_a_run_or_scores_a_model_that_does_not_fit():
    fit_tiny("run")
    before = contents("run")
    with pytest.raises(Refused, match="holds other results"):
        evaluate("run", ["run_dir=run"])
    with pytest.raises(Refused, match="does not fit the model"):
        evaluate("run", ["model.plain=true"])
    assert contents("run") == before and not Path("runs").exists()


def test_an_evaluation_of_a_newer_format_is_refused():
    scored = evaluate(fit_tiny("run", "debug=fast"), ["run_dir=out"])
    assert load_run("out") == scored and scored.summary["format"] == 1
    Path("out/summary.json").write_text(json.dumps(scored.summary | {"format": 2}))
    with pytest.raises(Refused, match="has format 2"):
        load_run("out")


class Wide(kit.Scripted):
    def evaluate(self, batch):
        wide = {"logits": Rows(self.model(batch[0])), "huge": Rows(batch[0].repeat(1, 20))}
        return super().evaluate(batch) | wide


def test_a_vector_from_score_is_named(monkeypatch):
    monkeypatch.setattr(kit.Scripted, "score", lambda self, rows: {"each": rows["logit"]})
    with pytest.raises(RunFailed, match="must give 'each' as one number"):
        fit_tiny("run")


def test_debug_overfit_drives_one_batchs_loss_to_zero():
    run = fit(
        load_config(["debug=overfit", "model=mlp", "data.batch_size=16", "data.augment=true"])
    )
    assert run.metrics["val/loss"] < 0.01 and run.metrics["val/samples"] == 16


def test_one_rank_runs_in_the_calling_process(inject):
    notes = inject()
    fit_tiny("run", "debug=fast")
    assert {note["pid"] for note in read_notes(notes, "seen")} == {os.getpid()}


EXPERIMENTS = sorted(path.stem for path in (ROOT / "conf" / "experiment").glob("*.yaml"))


@pytest.mark.parametrize("experiment", EXPERIMENTS)
@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_early_stopping_goes_on_top_of_any_experiment(experiment, metric):
    config = load_config([f"experiment={experiment}", f"+early_stop={metric}", "debug=fast"])
    assert (config.early_stop.monitor, config.early_stop.mode) == (
        f"val/{metric}",
        "min" if metric == "loss" else "max",
    )


@pytest.mark.parametrize("off", ["early_stop=null", "~early_stop"])
def test_an_experiments_early_stopping_can_be_turned_off(off):
    assert "early_stop" in load_config(["experiment=tiny", "+early_stop.patience=1"], CONF)
    assert "early_stop" not in load_config(["experiment=tiny", "+early_stop.patience=1", off], CONF)
