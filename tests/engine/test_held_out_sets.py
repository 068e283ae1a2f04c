"""Several validation and test sets, and none."""

import os
import signal
from pathlib import Path

import pytest
import torch.nn.functional as F
from matplotlib.figure import Figure

from instep import Data, Refused, evaluate, fit, load_config, load_run
from instep.data.datasets import from_datasets
from tests import kit
from tests.helpers import (
    CONF,
    assert_same_run,
    checkpoint,
    fit_tiny,
    read_notes,
)

pytestmark = [pytest.mark.thorough, pytest.mark.slow]

MORE = [
    "+data.val_ood={_target_:tests.kit.Points,size:37,seed:3}",
    "+data.test_ood={_target_:tests.kit.Points,size:2,seed:4}",  # fewer batches than ranks
]
NONE = ["data.val=null", "data.val_fraction=0"]


def plain_loss(weights, size, seed):
    net, data = kit.Net().eval(), kit.Points(size, seed)
    net.load_state_dict(weights)
    return F.cross_entropy(net(data.points), data.targets).item()


@pytest.fixture
def runs(on_ranks):
    monitored = ["+early_stop=loss", "early_stop.monitor=val_ood/loss", "early_stop.patience=9"]
    calls = {"more": ["experiment=tiny", *MORE, *monitored], "none": ["experiment=tiny", *NONE]}
    stop = {"what": "terminate", "rank": 1, "step": 20}
    calls["stopped"] = {"overrides": calls["none"], "fault": stop}
    return on_ranks("held-out", 3, calls | {"./stopped": calls["none"]})


def test_each_set_gets_the_score_of_a_plain_loop_and_any_can_choose_the_best(runs):
    run = load_run(runs / "more")
    scores = {line["step"]: line["val_ood/loss"] for line in run.history if "val/loss" in line}
    assert list(scores) == [10, 20, 30, 40, 50, 60]
    assert run.summary["best"]["step"] == min(scores, key=scores.get)
    best = checkpoint(run.folder, "best.pt")["model"]
    sets = {"val": (101, 1), "test": (53, 2), "val_ood": (37, 3), "test_ood": (2, 4)}
    for name, (size, seed) in sets.items():
        assert run.metrics[f"{name}/loss"] == pytest.approx(plain_loss(best, size, seed), rel=1e-5)
        assert run.metrics[f"{name}/samples"] == run.metrics[f"{name}/distinct"] == size
    results = [note["metrics"] for note in read_notes(runs / "more-notes", "result")]
    assert results == [run.metrics] * 3
    again = evaluate(run, ["split=test_ood"]).metrics
    assert again["test_ood/loss"] == pytest.approx(run.metrics["test_ood/loss"], rel=1e-12)


def test_further_sets_change_neither_the_training_nor_the_other_scores():
    cut = ["data.val=null", "data.test=null"]
    plain, more = fit_tiny("plain", *cut), fit_tiny("more", *cut, *MORE)
    assert {k: v for k, v in more.metrics.items() if "_ood/" not in k} == plain.metrics


def test_the_terminal_the_curves_and_compare_show_every_set(start, capsys, monkeypatch):
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: figures.append(a[0]) or save(*a, **k))
    run = fit_tiny("run", *MORE)
    shown = capsys.readouterr().out
    assert shown.count("val_ood/loss") == 6 and "37 val_ood" in shown
    assert f"test_ood  loss {run.metrics['test_ood/loss']:.4g}" in shown
    (panel,) = [axes for axes in figures[0].axes if axes.get_title() == "val*/loss"]
    assert [text.get_text() for text in panel.get_legend().get_texts()][:2] == ["val", "val_ood"]
    scores = [line["val_ood/loss"] for line in run.history if "val/loss" in line]
    assert list(panel.get_lines()[1].get_ydata()) == scores


class StopsInTheSecondSet(kit.Scripted):
    def evaluate(self, batch):
        self.batches = getattr(self, "batches", 0) + (self.steps_done == 20)
        if self.batches == 8 and kit.fault("stop in the second set"):  # `val` has seven
            os.kill(os.getpid(), signal.SIGTERM)
        return super().evaluate(batch)


def test_a_stop_in_the_second_set_makes_the_resumed_run_score_both(inject):
    settings = [*MORE, f"task._target_={__name__}.StopsInTheSecondSet"]
    fit_tiny("unbroken", *settings)
    inject(what="stop in the second set")
    with pytest.raises(KeyboardInterrupt):
        fit_tiny("run", *settings)
    assert (checkpoint("run")["step"], list(checkpoint("run")["validations"])) == (20, [10])
    inject()
    fit_tiny("run", *settings)
    assert_same_run("run", "unbroken")


def with_splits(names):
    made = from_datasets(kit.Points(64), kit.Points(16))
    return Data({"train": made.splits["train"]} | dict.fromkeys(names, made.splits["val"]))


def test_a_split_that_is_not_scored_gets_a_warning(capsys):
    config = load_config(["experiment=tiny", "data.batch_size=8"], CONF)
    plan = {key: config.data[key] for key in ("batch_size", "eval_batch_size", "num_workers")}
    config.data = plan | {"_target_": f"{__name__}.with_splits", "names": ["val", "dev"]}
    run = fit(config)
    assert "The split dev is not scored" in capsys.readouterr().err
    assert {name.partition("/")[0] for name in run.metrics} == {"val"}


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ([MORE[0].replace("val_ood", "ood")], "name it val_NAME or test_NAME"),
        ([*MORE, "checkpoint.monitor=test_ood/loss"], "which the validation does not report"),
        ([*MORE, *NONE], "Did you mean val_ood/loss?"),
        ([*NONE, "+early_stop=loss"], "early_stop.monitor is val/loss, but the data has no valid"),
        ([*NONE, "schedule=plateau"], "schedule.monitor is val/loss, but the data has no valid"),
    ],
)
def test_what_needs_another_set_is_refused(overrides, named):
    with pytest.raises(Refused) as refusal:
        fit_tiny("run", *overrides)
    assert named in str(refusal.value) and not Path("run").exists()


def test_without_validation_the_last_checkpoint_stands_for_the_best(runs):
    run = load_run(runs / "none")
    assert (run.status, run.summary["best"]["step"]) == ("finished", 60)
    assert not any(name.startswith("val") for line in run.history for name in line)
    assert checkpoint(run.folder, "best.pt")["step"] == 60
    last = checkpoint(run.folder)["model"]
    assert run.metrics["test/loss"] == pytest.approx(plain_loss(last, 53, 2), rel=1e-5)
    assert run.model[0].weight.equal(last["0.weight"])
    assert evaluate(run).metrics["test/loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-12)
    assert_same_run(runs / "stopped", run.folder)


def test_without_validation_the_same_weights_are_trained(unbroken):
    fit_tiny("run", *NONE)
    assert checkpoint("run")["model"]["0.weight"].equal(
        checkpoint(unbroken(1))["model"]["0.weight"]
    )
    longer = fit(load_config(["resume=run", "trainer.max_steps=70"], CONF))
    assert longer.summary["best"]["step"] == checkpoint("run", "best.pt")["step"] == 70
