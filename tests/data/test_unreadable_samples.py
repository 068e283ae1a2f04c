"""Samples that are None, and data.skip_unreadable."""

import pytest
import torch
from torch.utils.data import IterableDataset

from instep import Plan, Rows, RunFailed, evaluate, gather
from tests import curve
from tests.curve import Curve, Regress, train, weights
from tests.helpers import CONF, TRAIN, assert_same_run, summary

pytestmark = pytest.mark.slow


# ---- Samples


class Corrupt(Curve):
    def __getitem__(self, index):
        if index in (5, 17):
            raise OSError("bad block")
        return super().__getitem__(index)


class MostlyThere(Curve):
    """One rank's three samples of the third step are None."""

    gaps = next(Plan(0, 10, 4).train_indices(96, start=2))[:3]

    def __getitem__(self, index):
        return None if len(self) == 96 and index in self.gaps else super().__getitem__(index)


class Absent(Curve):
    def __getitem__(self, index):
        return None if index in (5, 17) else super().__getitem__(index)


class Gathers(Regress):
    def loss(self, batch):
        gather(batch[0])
        return super().loss(batch)


class Predicts(Regress):
    def evaluate(self, batch):
        return {"loss": self.loss(batch), "label": Rows(batch[1])}


EPOCHS = ["trainer.max_steps=24", "data.skip_unreadable=4"]
UNREADABLE = {f"Sample {index} of {split}" for index in (5, 17) for split in ("train", "val")}


@pytest.fixture
def runs(on_ranks):
    corrupt = curve.overrides(*EPOCHS, "data.num_workers=1", data=Corrupt, task=Predicts)
    calls = {
        "corrupt": corrupt,
        "half": [*corrupt, "run_dir=resumed", "trainer.max_steps=12"],
        "resumed": corrupt,
        "too_many": [*corrupt, "data.skip_unreadable=3"],
    }
    return on_ranks("unreadable", 3, calls)


@pytest.mark.thorough
def test_an_unreadable_sample_is_left_out_and_counts_once(runs):
    train("trainer.max_steps=24", data=Absent)
    torch.testing.assert_close(weights(runs / "corrupt"), weights("run"))
    assert set(summary(runs / "corrupt")["skipped"]["samples"]) == UNREADABLE
    assert summary(runs / "corrupt")["metrics"]["val/samples"] == 21
    assert_same_run(runs / "resumed", runs / "corrupt")
    log = (runs / "resumed" / "log.txt").read_text()
    assert [log.count(f"{name} cannot be read (OSError: bad block)") for name in UNREADABLE] == [
        1
    ] * 4
    assert "data.skip_unreadable allows 3" in curve.error_of(runs, "too_many")


@pytest.mark.thorough
def test_a_rank_without_samples_cannot_gather_and_says_so(start):
    words = curve.overrides("trainer.timeout=1h", "trainer.gpus=3", task=Gathers, data=MostlyThere)
    output = start(*TRAIN, "--config-dir", CONF, *words).ends(1).output
    assert "gather() and SyncBatchNorm need every rank" in output


def test_predictions_keep_their_index_past_unreadable_samples(runs):
    rows = evaluate(runs / "corrupt", ["split=val", "trainer.gpus=1"]).predictions
    labels = Curve(23, seed=1).targets
    assert [int(row["index"]) for row in rows] == [n for n in range(23) if n not in (5, 17)]
    assert all(float(row["label"]) == labels[int(row["index"])] for row in rows)


def test_by_default_an_unreadable_sample_ends_the_run_and_names_the_key():
    with pytest.raises(RunFailed, match=r"(?s)loading sample (5|17).*data\.skip_unreadable"):
        train(data=Corrupt)


class Stream(IterableDataset):
    def __init__(self, size, seed=0):
        self.samples = Absent(size, seed)

    def __iter__(self):
        return (self.samples[index] for index in range(len(self.samples)))


def refuse_the_largest(sample):
    if sample[1] == Curve(23, seed=1).targets.max():
        raise ValueError("too large")
    return sample


def test_a_stream_may_give_none_and_its_transform_may_fail():
    transform = f"data.eval_transform={{_target_:{__name__}.refuse_the_largest,_partial_:true}}"
    run = train(
        "data.sharded=false", "data.skip_unreadable=1", transform, data=Stream, task=Predicts
    )
    largest = int(Curve(23, seed=1).targets.argmax())
    assert run.summary["skipped"]["samples"] == [
        f"Sample {largest % 4} in batch {largest // 4 + 1} of val"
    ]
    kept = [int(row["index"]) for row in evaluate(run, ["split=val"]).predictions]
    assert kept == [n for n in range(23) if n not in (5, 17, largest)]
