"""`Rows` of any items, `Sum`, torchmetrics, and other state that an evaluation keeps."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sklearn.metrics import r2_score

from instep import Mean, Rows, RunFailed, Sum, evaluate, load_run
from tests import curve
from tests.curve import Curve, Regress, train
from tests.helpers import CONF, EVAL, TRAIN, checkpoint, summary

pytestmark = [pytest.mark.thorough, pytest.mark.slow]

VAL = Curve(23, seed=1)


def word(target):
    return f'=x, "{float(target):.2f}"\né'


def positives(inputs):
    return inputs[inputs > 0]


class Ragged(Regress):
    def loss(self, batch):
        return {"loss": super().loss(batch), "tokens": Sum(batch[0].numel())}

    def evaluate(self, batch):
        return self.loss(batch) | {
            "positive": Sum((batch[0] > 0).sum()),
            "word": Rows([word(target) for target in batch[1]]),
            "ragged": Rows([positives(row) for row in batch[0]]),
            "record": Rows(tuple({"box": row[:1], "n": len(positives(row))} for row in batch[0])),
            "array": Rows(batch[1].numpy()),
        }

    def score(self, rows):
        assert rows["word"] == [word(target) for target in VAL.targets]
        torch.testing.assert_close(rows["ragged"], [positives(row) for row in VAL.inputs])
        assert torch.equal(rows["array"], VAL.targets)
        return {"counted": sum(record["n"] for record in rows["record"])}


class ComputesInScore(Regress):
    def evaluate(self, batch):
        return {
            "loss": self.loss(batch),
            "guess": Rows(self.model(batch[0])),
            "label": Rows(batch[1]),
        }

    def score(self, rows):
        from torchmetrics import R2Score

        metric = R2Score()
        metric.update(rows["guess"], rows["label"])
        return {"r2": metric.compute()}


class UpdatesInEvaluate(Regress):
    def __init__(self, model):
        from torchmetrics import R2Score

        super().__init__(model)
        self.r2 = R2Score()

    def evaluate(self, batch):
        self.r2.update(self.model(batch[0]), batch[1])
        return {"loss": self.loss(batch)}

    def score(self, rows):
        value = self.r2.compute()
        self.r2.reset()
        return {"r2": value}


class CollectsInTheModel(Regress):
    """No library: a list inside the model, which `evaluate` fills."""

    def __init__(self, model):
        super().__init__(model)
        model.seen = []

    def evaluate(self, batch):
        self.model.seen.append((batch[1], self.model(batch[0])))
        return {"loss": self.loss(batch)}

    def score(self, rows):
        pairs, self.model.seen = self.model.seen, []
        return {"r2": r2_score(*map(torch.cat, zip(*pairs, strict=True)))}


class InAPlainDict(UpdatesInEvaluate):
    def __init__(self, model):
        super().__init__(model)
        self.metrics = {"r2": self.r2}
        del self.r2

    def evaluate(self, batch):
        self.metrics["r2"].update(self.model(batch[0]), batch[1])
        return {"loss": self.loss(batch)}

    def score(self, rows):
        value = self.metrics["r2"].compute()
        self.metrics["r2"].reset()
        return {"r2": value}


class KeepsRareSamples(ComputesInScore):
    """The first batch, which the trial sees, has none."""

    def __init__(self, model):
        super().__init__(model)
        self.rare = []

    def evaluate(self, batch):
        self.rare += [float(target) for target in batch[1] if target in VAL.targets[5::4]]
        return super().evaluate(batch)

    def score(self, rows):
        rare, self.rare = self.rare, []
        assert sorted(rare) == sorted(VAL.targets[5::4].flatten().tolist())
        return super().score(rows)


class KeepsTheBest(ComputesInScore):
    """Only rank 0 updates this metric, and no one resets it."""

    def __init__(self, model):
        from torchmetrics import MaxMetric

        super().__init__(model)
        self.best = MaxMetric()

    def score(self, rows):
        scores = super().score(rows)
        self.best.update(scores["r2"])
        return scores | {"best": self.best.compute()}


class FillsACache(ComputesInScore):
    def loss(self, batch):
        self.model.cache = torch.ones(len(batch[0]))
        return super().loss(batch)


class UpdatesInLoss(UpdatesInEvaluate):
    def loss(self, batch):
        if self.training:
            self.r2.update(self.model(batch[0]).detach(), batch[1])
        return super().loss(batch)

    evaluate = Regress.evaluate


METRICS = [
    ComputesInScore,
    UpdatesInEvaluate,
    InAPlainDict,
    CollectsInTheModel,
    KeepsRareSamples,
    KeepsTheBest,
    FillsACache,
]
CALLS = {task.__name__: curve.overrides(task=task) for task in (*METRICS, UpdatesInLoss)}
CALLS["Ragged"] = curve.overrides("trainer.log_every=3", "trainer.accumulate=2", task=Ragged)
CALLS["monitored"] = [
    *CALLS["UpdatesInEvaluate"],
    "checkpoint.monitor=val/r2",
    "checkpoint.mode=max",
]
CALLS["UpdatesInLoss"] = CALLS.pop("UpdatesInLoss")  # last, since a failure ends the ranks' work


@pytest.fixture(params=[1, 3])
def ranks(request):
    return request.param


@pytest.fixture
def runs(on_ranks, ranks):
    return on_ranks("metrics", ranks, CALLS)


def test_sums_and_lists_reach_the_log_and_score(runs):
    assert curve.error_of(runs, "Ragged") is None
    run, positive = load_run(runs / "Ragged"), (VAL.inputs > 0).sum()
    tokens = {line["step"]: line["train/tokens"] for line in run.history}
    assert tokens == {3: 120, 4: 40, 6: 80, 8: 80}
    assert run.metrics["val/positive"] == run.metrics["val/counted"] == positive
    assert run.metrics["val/tokens"] == 92


def test_a_sum_goes_on_after_a_resume():
    settings = ["trainer.log_every=8", "trainer.val_every=8"]
    assert train(*settings, "trainer.max_time=0.001s", task=Ragged).status == "interrupted"
    assert train(*settings, task=Ragged).history[-1]["train/tokens"] == 320


def test_strings_and_ragged_items_reach_predictions_csv():
    done = evaluate(train(task=Ragged), ["split=val"])
    assert [row["word"] for row in done.predictions] == [word(each) for each in VAL.targets]
    assert "\"'=x," in (done.folder / "predictions.csv").read_text()
    for row, inputs in zip(done.predictions, VAL.inputs, strict=True):
        assert json.loads(row["ragged"]) == positives(inputs).tolist()
        assert json.loads(row["record"]) == {"box": inputs[:1].tolist(), "n": (inputs > 0).sum()}


def r2_of(folder, name="last.pt"):
    model = curve.mlp()
    model.load_state_dict(checkpoint(folder, name)["model"])
    return r2_score(VAL.targets, model(VAL.inputs).detach())


@pytest.mark.parametrize("name", [*(task.__name__ for task in METRICS), "monitored"])
def test_a_metric_object_gives_one_processs_value_from_the_first_validation_on(runs, ranks, name):
    assert curve.error_of(runs, name) is None
    logged = [line["val/r2"] for line in load_run(runs / name).history if "val/r2" in line]
    expected = [r2_of(runs / name, "previous.pt"), r2_of(runs / name)]
    assert logged == pytest.approx(expected, abs=1e-5)
    alone = ranks > 1 and name not in ("ComputesInScore", "KeepsTheBest", "FillsACache")
    log = (runs / name / "log.txt").read_text()
    assert log.count("rank 0 evaluates every batch itself") == alone


def test_a_metric_object_is_right_in_an_evaluation_on_several_ranks(start):
    train(task=UpdatesInEvaluate)
    start(*EVAL, "ckpt=run/checkpoints/last.pt", "trainer.gpus=2", "run_dir=out").ends()
    assert summary("out")["metrics"]["val/r2"] == pytest.approx(r2_of("run"), abs=1e-5)


def test_a_metric_object_that_each_rank_feeds_in_training_is_not_computed(runs, ranks):
    error = curve.error_of(runs, "UpdatesInLoss")
    assert error is None if ranks == 1 else "score() computes the metric r2" in error


class Gathers(Regress):
    def score(self, rows):
        assert (
            not dist.is_initialized()
            and dist.is_initialized is dist.distributed_c10d.is_initialized
        )
        dist.all_reduce(torch.ones(1))
        return {}


def test_a_collective_in_score_is_named_long_before_the_timeout(start):
    words = [*TRAIN, "--config-dir", CONF, *curve.overrides(task=Gathers)]
    output = start(*words, "trainer.gpus=2", "trainer.timeout=1h").ends(1).output
    assert "Rank 0, scoring," in output
    assert "dist.all_reduce(torch.ones(1))" in output and output.count("collective") == 1


class Misaligned(Regress):
    def __init__(self, model, how):
        super().__init__(model)
        self.how = how

    def evaluate(self, batch):
        size = len(batch[0])
        rows = {
            "filtered": lambda: {"x": Rows(batch[0][1:])},
            "short_list": lambda: {"x": Rows(["a"])},
            "one_string": lambda: {"x": Rows("abcd")},
            "sometimes": lambda: {"x": Rows(batch[0])} if size == 4 else {},
            "padded": lambda: {"x": Rows(torch.ones(size, size))},
            "bare": lambda: {"x": np.float32(1)},
        }[self.how]()
        return {"loss": Mean(0.5, np.int64(1))} | rows


@pytest.mark.parametrize(
    ("how", "said"),
    [
        ("filtered", "batch's 4 samples, not 3"),
        ("short_list", "batch's 4 samples, not 1"),
        ("one_string", "not a single str"),
        ("sometimes", "for some batches only"),
        ("padded", "differ in shape"),
        ("bare", "as a Mean, a Sum or Rows"),
    ],
)
def test_rows_that_do_not_line_up_with_the_samples_are_refused(how, said):
    with pytest.raises(RunFailed, match=said):
        train(f"+task.how={how}", task=Misaligned)
    if how not in ("sometimes", "padded"):  # one batch shows it, so no step is taken
        assert not Path("run/metrics.jsonl").exists() or load_run("run").history == []
