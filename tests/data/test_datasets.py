from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from instep import (
    Data,
    Mean,
    Plan,
    Refused,
    RunFailed,
    Split,
    Task,
    fit,
    load_config,
)
from instep.data.datasets import from_datasets
from instep.loading import splitting, tensors, workers
from instep.loading.images import ShiftAndFlip
from tests import curve, kit
from tests.helpers import CONF, assert_same_run, fit_tiny, read_notes, samples_by_step, summary

labels = st.lists(st.integers(0, 4), min_size=5, max_size=80).map(np.array)


@given(labels, st.sampled_from([0.1, 0.3]))
def test_a_cut_takes_its_share_of_every_class_and_leaves_some(labels, fraction):
    kept, held = splitting.cut(labels, fraction)
    assert sorted([*kept, *held]) == list(range(len(labels)))
    assert set(labels[kept]) == set(labels)
    for label, count in Counter(labels).items():
        assert abs((labels[held] == label).sum() - fraction * count) < 1


@given(labels, st.integers(2, 5))
def test_the_folds_validate_on_every_sample_once_and_evenly(labels, folds):
    held = [splitting.fold_out(labels, folds, fold)[1] for fold in range(folds)]
    assert sorted(np.concatenate(held)) == list(range(len(labels)))
    for label in set(labels):
        counts = [(labels[part] == label).sum() for part in held]
        assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("largest", [3, 500, 2000, 10**7])
def test_integer_targets_of_a_regression_are_cut_by_the_given_fractions(largest):
    targets = torch.randint(largest, (1000,), generator=torch.Generator().manual_seed(0))
    splits = from_datasets(TensorDataset(torch.zeros(1000, 1), targets)).splits
    assert [splits[name].size for name in ("test", "val")] == pytest.approx([100, 90], abs=2)


class Plain(Split):
    """The contract at its barest: iterators that are no generators."""

    size, points = 64, kit.Points(64)

    def train_batches(self, plan, start):
        batches = plan.train_indices(self.size, start)
        return map(lambda rows: [self.points[rows[share]] for share in plan.shares()], batches)

    def eval_batches(self, plan):
        batches = [torch.tensor(rows) for rows in plan.eval_indices(self.size)]
        return iter([(len(rows), self.points[rows]) for rows in batches])


def own_source():
    return Data({"train": Plain(), "val": Plain()})


def test_a_source_of_ones_own_needs_only_the_contract():
    config = load_config(["experiment=tiny", "trainer.max_steps=20"], CONF)
    sizes = {"batch_size": 16, "eval_batch_size": None, "num_workers": 0}
    config.data = {"_target_": f"{__name__}.own_source", **sizes}
    run = fit(config)
    assert run.metrics["val/distinct"] == 64 and run.metrics["val/accuracy"] > 0.5


def test_balanced_sampling_draws_a_rare_class_as_often_as_a_common_one():
    skewed = TensorDataset(torch.zeros(1000, 1), (torch.arange(1000) < 50).long())

    def rare_share(balanced):
        batches = (
            from_datasets(skewed, balanced=balanced)
            .splits["train"]
            .train_batches(Plan(0, 100, 1), 0)
        )
        return torch.cat([batch[1] for (batch,) in islice(batches, 40)]).float().mean()

    assert rare_share(False) == pytest.approx(0.05, abs=0.01)
    assert rare_share(True) == pytest.approx(0.5, abs=0.03)


@given(st.integers(1, 4), st.integers(1, 2), st.integers(0, 70))
def test_augmentation_on_the_device_depends_only_on_the_seed_and_the_step(ranks, accumulate, start):
    images = torch.arange(50 * 16, dtype=torch.float32).view(50, 1, 4, 4)
    split = tensors.TensorSplit(images, augment=ShiftAndFlip(1))
    ((expected,),) = next(islice(split.train_batches(Plan(3, 9, 1), 0), start, None))
    plans = [Plan(3, 9, 1, accumulate, rank=rank, world_size=ranks) for rank in range(ranks)]
    parts = [batch[0] for plan in plans for batch in next(split.train_batches(plan, start))]
    assert torch.equal(torch.cat(parts), expected)


def test_shift_and_flip_gives_every_shift_and_nothing_else():
    torch.manual_seed(0)
    image = torch.arange(1, 25, dtype=torch.uint8).view(1, 2, 3, 4)
    padded = F.pad(image[0], [1] * 4)
    crops = [padded[:, top : top + 3, left : left + 4] for top in range(3) for left in range(3)]
    possible = {str(each.tolist()) for crop in crops for each in (crop, crop.flip(2))}
    assert {
        str(each.tolist()) for each in ShiftAndFlip(1)(image.expand(500, -1, -1, -1))
    } == possible


def test_data_past_the_device_limit_is_refused():
    with pytest.raises(Refused, match="past the 8 GiB limit"):
        tensors.TensorSplit(torch.zeros(1).expand(2**31 + 1))


def test_rows_past_their_limit_are_refused_after_one_batch(monkeypatch):
    monkeypatch.setattr("instep.engine.rows.ROWS_LIMIT", 1000)
    with pytest.raises(RunFailed, match="Rows would take"):
        fit_tiny("run")
    assert fit_tiny("few", "trainer.eval_samples=20").metrics["val/samples"] == 20


@pytest.mark.slow
def test_workers_change_no_result():
    fit_tiny("none", "trainer.max_steps=20")
    fit_tiny("two", "trainer.max_steps=20", "data.num_workers=2")
    assert_same_run("two", "none")


def test_every_kind_of_tensor_arrives_from_a_worker_as_it_was():
    sent = {
        "small": torch.arange(6).view(2, 3),
        "one flag": torch.tensor(True),
        "empty": torch.ones(0, 2),
        "bf16": torch.ones(3, dtype=torch.bfloat16),
        "channels last": torch.rand(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "large": torch.rand(workers.INLINE_BYTES),
    }
    (got,) = workers.load([sent], [0], Plan(0, 1, 1), workers=1)
    torch.testing.assert_close(got, sent, rtol=0, atol=0, check_stride=True)
    assert got["large"].is_shared() and not got["small"].is_shared()


def test_a_workers_error_shows_the_users_frames(inject):
    inject(what="bad sample", step=77)
    with pytest.raises(RunFailed) as failure:
        fit_tiny("run", "data.num_workers=1")
    first, *_, last, _ = str(failure.value).splitlines()
    assert (first, last) == ("Rank 0, loading sample 77, failed:", "KeyError: 'no such sample'")
    assert "kit.py" in str(failure.value)


class Ragged(curve.Curve):
    def __init__(self, size, seed=0):
        super().__init__(size, seed)
        self.seed = seed

    def __getitem__(self, index):
        inputs, targets = super().__getitem__(index)
        return inputs.expand(1 + (index + self.seed) % 3, 4), targets


def pooled(samples):
    return torch.utils.data.default_collate([(rows.mean(0), target) for rows, target in samples])


def test_samples_of_unequal_sizes_are_not_blamed_for_a_failed_collate():
    with pytest.raises(RunFailed, match=r"(?s)joining samples.*data\.collate must pad"):
        curve.train(data=Ragged)


def as_dict(samples):
    images, labels = torch.utils.data.default_collate(samples)
    return {"image": images, "label": labels, "names": ["text"] * len(samples)}


class ByName(Task):
    def loss(self, batch):
        assert batch["image"].shape[1:] == (3, 8, 8) and batch["names"][0] == "text"
        return Mean.of(
            F.cross_entropy(self.model(batch["image"]), batch["label"], reduction="none")
        )


@pytest.mark.slow
def test_any_dataset_with_v2_transforms_a_collate_and_dict_batches():
    def steps(*names):
        v2 = "torchvision.transforms.v2"
        listed = [{"_target_": f"{v2}.{name}", **options} for name, options in names]
        return {"_target_": f"{v2}.Compose", "transforms": listed}

    floats = [("ToImage", {}), ("ConvertImageDtype", {})]
    config = load_config(
        ["data=dataset", "model=mlp", "task=scripted", "debug=fast", "+model.num_classes=10"], CONF
    )
    config.data.train = {
        "_target_": "torchvision.datasets.FakeData",
        "size": 200,
        "image_size": [3, 12, 12],
    }
    config.data.transform = steps(("RandomCrop", {"size": 8}), *floats)
    config.data.eval_transform = steps(("CenterCrop", {"size": 8}), *floats)
    config.data.collate = {"_target_": f"{__name__}.as_dict", "_partial_": True}
    config.task._target_ = f"{__name__}.ByName"
    assert fit(config).metrics["test/samples"] == 20


def stream(*overrides, shares=None):
    def section(size, shares):
        return f"{{_target_:tests.kit.Stream,size:{size},shares:{shares or 'null'}}}"

    parts = [f"~data.{name}" for name in ("train", "val", "test")]
    parts += [
        f"+data.train={section(90, shares and [60, 25, 5])}",
        f"+data.val={section(101, shares)}",
    ]
    return [
        "experiment=tiny",
        *parts,
        f"data.sharded={bool(shares)}",
        "trainer.max_steps=30",
        *overrides,
    ]


UNEVEN = stream("data.num_workers=2", shares=[80, 21, 0])
STOP = {"what": "terminate", "step": 13}
CALLS = {
    "whole": stream(),
    "uneven": UNEVEN,
    "stopped": {"overrides": UNEVEN, "fault": STOP},
    "./stopped": UNEVEN,
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["whole", "uneven"])
def test_a_stream_finishes_and_evaluation_counts_every_sample(on_ranks, name):
    result = summary(on_ranks("streams", 3, CALLS) / name)
    assert result["status"] == "finished"
    assert result["metrics"]["val/samples"] == result["metrics"]["val/distinct"] == 101


@pytest.mark.thorough
def test_a_stream_that_does_not_shard_gives_the_samples_of_one_rank(on_ranks):
    runs = on_ranks("streams", 3, CALLS)
    seen = samples_by_step(read_notes(runs / "whole-notes", "seen"))
    assert [index for step in range(1, 31) for index in seen[step]] == [
        n % 90 for n in range(30 * 16)
    ]
    assert summary(runs / "whole")["metrics"]["val/in_order"] == 1


def test_a_stream_resumes_exactly(on_ranks):
    runs = on_ranks("streams", 3, CALLS)
    assert any(
        "SIGTERM" in note.get("error", "") for note in read_notes(runs / "stopped-notes", "result")
    )
    assert_same_run(runs / "stopped", runs / "uneven")


def test_a_stream_must_say_whether_it_shards_and_how_long_to_train():
    for override, named in (
        ("data.sharded=null", "data.sharded=true"),
        ("trainer.max_steps=null", "no epochs"),
    ):
        with pytest.raises(Refused, match=named):
            fit(load_config(stream(override), CONF))
