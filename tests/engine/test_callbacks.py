import csv
import os
import signal
from pathlib import Path

import pytest
import torch

from instep import (
    Callback,
    Refused,
    RunFailed,
    Text,
    evaluate,
    fit,
    load_config,
    load_run,
)
from tests import kit
from tests.helpers import CONF, assert_same_run, checkpoint, fit_tiny, read_notes

pytestmark = [pytest.mark.thorough, pytest.mark.slow]


class Probe(Callback):
    def __init__(self, num_classes):
        self.num_classes, self.fixed = num_classes, torch.rand(())

    def on_step(self, task, step):
        modes = [task.training, torch.is_grad_enabled()]
        kit.note("called", step=step, draw=torch.rand(()).item(), modes=modes)
        if kit.fault("terminate in a callback", step):
            os.kill(os.getpid(), signal.SIGTERM)
        if kit.fault("callback raises", step):
            raise LookupError("the callback's own mistake")
        return {
            "rank": kit.rank(),
            "classes": self.num_classes,
            "draw": torch.rand(()) + self.fixed,
            "output": task.model(torch.ones(2, 8)).sum(),
            "words": Text(f"step {int(task.steps_done)}"),
        }


class Prune(Callback):
    """Each rank would prune another row."""

    def on_step(self, task, step):
        task.model[0].weight[kit.rank()] = 0


class Witness(kit.Scripted):
    def loss(self, batch):
        kit.note("weights", step=int(self.steps_done), total=self.model[0].weight.sum().item())
        return super().loss(batch)


class Returning(Callback):
    def __init__(self, what):
        self.what = what

    def on_step(self, task, step):
        return {"list": [1], "vector": {"v": torch.ones(3)}}[self.what]


class Idle(Callback):
    pass


def with_callback(name, every, **arguments):
    listed = "".join(f",{key}:{value}" for key, value in arguments.items())
    return f"+callbacks.{name.lower()}={{_target_:{__name__}.{name},every:{every}{listed}}}"


PROBE, DUE = with_callback("Probe", 5), list(range(5, 61, 5))  # step 10 is also validated


def steps_called(notes):
    return sorted(note["step"] for note in read_notes(notes, "called"))


def test_a_callback_runs_when_it_is_due_and_changes_nothing_else(inject, unbroken):
    notes = inject()
    run = fit_tiny("run", PROBE)
    assert steps_called(notes) == DUE
    assert {tuple(note["modes"]) for note in read_notes(notes, "called")} == {(False, False)}
    lines = [line for line in run.history if "probe/draw" in line]
    assert [(line["step"], line["probe/classes"]) for line in lines] == [(s, 3) for s in DUE]
    assert len({line["probe/draw"] for line in lines}) == len(DUE)
    assert [path.read_text() for path in sorted(Path("run/media").glob("probe_words_*"))] == [
        f"step {step}" for step in DUE
    ]
    plain = load_run(unbroken(1))
    others = [{k: v for k, v in line.items() if "probe/" not in k} for line in run.history]
    assert [line for line in others if len(line) > 1] == plain.history
    assert run.metrics == plain.metrics


@pytest.mark.parametrize(
    ("what", "step"),
    [
        *(("terminate", step) for step in (14, 15, 20)),  # at 20, the validation is left for later
        *(("terminate in a callback", step) for step in (15, 20, 60)),
    ],
)
def test_a_stop_neither_repeats_nor_skips_a_call(inject, what, step):
    fit_tiny("unbroken", PROBE)
    first = inject(what=what, step=step)
    with pytest.raises(KeyboardInterrupt):
        fit_tiny("run", PROBE)
    second = inject()
    fit(load_config(["resume=run"], CONF))
    assert steps_called(first) + steps_called(second) == DUE
    assert_same_run("run", "unbroken")


def test_after_a_crash_each_call_is_logged_once(inject):
    fit_tiny("unbroken", PROBE)
    inject(what="raise", step=27)  # the last save was at step 21
    with pytest.raises(RunFailed):
        fit_tiny("run", PROBE)
    notes = inject()
    fit_tiny("run", PROBE)
    assert steps_called(notes)[0] == 25
    assert_same_run("run", "unbroken")


def test_a_resume_may_add_and_remove_callbacks(inject):
    fit_tiny("run", "trainer.max_steps=12")
    notes = inject()
    fit(load_config(["resume=run", "trainer.max_steps=22", PROBE], CONF))
    fit(load_config(["resume=run", "trainer.max_steps=32", "callbacks.probe=null"], CONF))
    more = ["callbacks=histograms", "callbacks.histograms.every=40"]
    run = fit(load_config(["resume=run", "trainer.max_steps=42", *more], CONF))
    assert steps_called(notes) == [15, 20]
    assert [line["step"] for line in run.history if "histograms/norm" in line] == [40]


def test_an_evaluation_needs_no_callback(monkeypatch):
    run = fit_tiny("run", PROBE, "trainer.max_steps=5")
    monkeypatch.delattr(f"{__name__}.Probe")
    assert evaluate(run).metrics["test/loss"] == run.metrics["test/loss"]


@pytest.fixture
def runs(on_ranks):
    pruned = ["experiment=tiny", with_callback("Prune", 10), f"task._target_={__name__}.Witness"]
    stop = {"what": "terminate in a callback", "rank": 1, "step": 20}
    probed = ["experiment=tiny", PROBE]
    calls = {
        "probed": probed,
        "pruned": pruned,
        "stopped": {"overrides": probed, "fault": stop},
        "./stopped": probed,
    }
    return on_ranks("callbacks", 3, calls)


def test_every_rank_runs_a_callback_with_the_same_draws_and_rank_0_is_logged(runs):
    notes = read_notes(runs / "probed-notes", "called")
    assert sorted((n["step"], n["rank"]) for n in notes) == [(s, r) for s in DUE for r in range(3)]
    assert len({(note["step"], note["draw"]) for note in notes}) == len(DUE)
    assert {line.get("probe/rank") for line in load_run(runs / "probed").history} == {0, None}


def test_a_signal_to_one_rank_in_a_callback_resumes_exactly(runs):
    assert steps_called(runs / "stopped-notes") == sorted(DUE * 3)
    assert_same_run(runs / "stopped", runs / "probed")


def test_a_callback_that_changes_weights_leaves_all_ranks_with_rank_0s(runs):
    notes = read_notes(runs / "pruned-notes", "weights")
    assert len(notes) == 3 * 60 and len({(note["step"], note["total"]) for note in notes}) == 60
    rows = checkpoint(runs / "pruned")["model"]["0.weight"].abs().sum(1)
    assert rows[0] == 0 and rows[1:].all()


def test_a_callbacks_error_on_one_rank_ends_all_and_shows_its_frame(tiny):
    fault = {"what": "callback raises", "rank": 1}
    output = tiny("trainer.gpus=2", PROBE, fault=fault).ends(1).output
    assert "Rank 1 on" in output and "in on_step" in output
    assert output.count("LookupError: the callback's own mistake") == 1


@pytest.mark.parametrize(
    ("override", "named"),
    [
        (with_callback("Probe", 0), "callbacks.probe.every must be a whole number from 1 up"),
        (with_callback("Probe", 5, classes=3), "Did you mean callbacks.probe.num_classes?"),
        (with_callback("Idle", 5), "needs an on_step(task, step) method"),
        (f"+callbacks.x._target_={__name__}.Probe", "Set +callbacks.x.every=STEPS"),
        ("+callbacks.x={_target_:torch.nn.ReLU,every:5}", "must give a Callback, not a ReLU"),
        (f"+callbacks.val={{_target_:{__name__}.Probe,every:5}}", "needs another name"),
        (f"+callbacks._target_={__name__}.Probe", "Each callback has a name"),
        ("+callbacks.x.every=5", "has no _target_"),
    ],
)
def test_a_bad_callback_is_refused_and_leaves_nothing(override, named):
    with pytest.raises(Refused) as refusal:
        fit_tiny("run", override)
    assert named in str(refusal.value) and not Path("run").exists()


@pytest.mark.parametrize(
    ("what", "named"), [("list", "must return a dict"), ("vector", "must give 'v' as one number")]
)
def test_what_cannot_be_logged_is_named(what, named):
    with pytest.raises(RunFailed, match=f"The callback returning {named}"):
        fit_tiny("run", with_callback("Returning", 1, what=what))


def test_the_shipped_callback_logs_each_weights_histogram_and_norm():
    run = fit_tiny("run", "callbacks=histograms", "callbacks.histograms.every=30")
    weights = dict(kit.Net().named_parameters())
    weights = {k: v for k, v in checkpoint("run")["model"].items() if k in weights}
    line = run.history[-1]
    for name, weight in weights.items():
        assert line[f"histograms/norm/{name}"] == pytest.approx(weight.norm().item())
        with Path(f"run/media/histograms_{name.replace('.', '_')}_00000060.csv").open() as file:
            rows = list(csv.DictReader(file))
        assert sum(int(row["count"]) for row in rows) == weight.numel()
        assert (float(rows[0]["from"]), float(rows[-1]["to"])) == (weight.min(), weight.max())
    whole = torch.cat([weight.flatten() for weight in weights.values()])
    assert line["histograms/norm"] == pytest.approx(whole.norm().item())
