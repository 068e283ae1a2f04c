"""A dataset's own generators and its `set_epoch`, and ranks that build different data."""

import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset

from instep import Plan, Refused
from instep.data.datasets import from_datasets
from instep.loading.indexed import IndexedSplit
from instep.loading.streams import StreamSplit
from tests import curve, kit
from tests.helpers import CONF, TRAIN

DICE = np.random.default_rng()


class Drawing(Dataset):
    def __init__(self, draw=None, generator=None):
        self.draw, self.nested = draw, {"deep": [generator]}

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return self.draw(self.nested["deep"][0]) if self.draw else 0.0


class Lazy(Drawing):
    generator = None

    def __getitem__(self, index):
        self.generator = self.generator or random.Random()
        return self.generator.random()


class InItsClass(Drawing):
    generator = random.Random()

    def __getitem__(self, index):
        return self.generator.random()


def from_a_global(_):
    return DICE.random()


def from_a_closure():
    generator = random.Random()
    return lambda _: generator.random()


def albumentations():
    import albumentations

    change = albumentations.Compose([albumentations.RandomBrightnessContrast(p=1)])
    return lambda _: float(change(image=np.full((2, 2, 3), 0.5, np.float32))["image"].sum())


def noisy_collate(samples, generator):
    return torch.tensor(generator.random(len(samples)))


def from_torch(generator):
    return torch.rand((), generator=generator, dtype=torch.float64).item()


SPLITS = {
    "Generator": lambda: IndexedSplit(Drawing(np.random.Generator.random, np.random.default_rng())),
    "RandomState": lambda: IndexedSplit(
        Drawing(np.random.RandomState.rand, np.random.RandomState())
    ),
    "torch": lambda: IndexedSplit(Subset(Drawing(from_torch, torch.Generator()), range(64))),
    "lazy": lambda: IndexedSplit(Lazy()),
    "class": lambda: IndexedSplit(InItsClass()),
    "global": lambda: IndexedSplit(Drawing(), transform=from_a_global),
    "closure": lambda: IndexedSplit(Drawing(), transform=from_a_closure()),
    "albumentations": lambda: IndexedSplit(Drawing(), transform=albumentations()),
    "collate": lambda: IndexedSplit(Drawing(), collate=partial(noisy_collate, generator=DICE)),
    "a stream's transform": lambda: StreamSplit(kit.Stream(64), False, from_a_closure()),
}


def batches(split, start=0, workers=0, steps=12):
    loaded = split.train_batches(Plan(0, 16, 16, num_workers=workers), start)
    return [batch.tolist() for (batch,) in islice(loaded, steps - start)]


@pytest.mark.parametrize("name", SPLITS)
def test_every_draw_is_new_and_none_depends_on_workers_or_a_resume(name, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")  # it would ask the internet
    make = SPLITS[name]
    alone = batches(make())
    assert len({value for batch in alone for value in batch}) == 192
    assert batches(make(), workers=2) == alone and batches(make(), start=7) == alone[7:]


class CropsTwice(Drawing):
    def __init__(self):
        self.dice = [random.Random(7), random.Random(7), random.Random(8)]

    def __getitem__(self, index):
        return torch.tensor([each.random() for each in self.dice])


@pytest.mark.parametrize("workers", [0, 2])
def test_generators_that_were_built_alike_draw_alike(workers):
    loaded = batches(from_datasets(CropsTwice()).splits["train"], workers=workers)
    assert all(image == mask != other for batch in loaded for image, mask, other in batch)


class Reorders(Dataset):
    def __init__(self, change):
        self.rows, self.change = np.arange(64.0), change

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]

    def set_epoch(self, epoch):
        self.change(self)


def test_set_epoch_cannot_move_held_out_samples_into_training():
    def train_on(change, **options):
        return batches(from_datasets(Reorders(change), **options).splits["train"])

    for shuffle in (
        lambda own: np.random.shuffle(own.rows),
        lambda own: setattr(own, "order", np.random.permutation(64).tolist()),
    ):
        with pytest.raises(Refused, match="held-out samples might move into training"):
            train_on(shuffle)
        assert train_on(shuffle, val=Drawing())
    with pytest.raises(Refused, match="length from 64 to 32"):
        train_on(lambda own: setattr(own, "rows", own.rows[:32]), val=Drawing())


class KnowsEpoch(Drawing):
    """Each call builds on the last one."""

    def __init__(self):
        self.settings, self.shift = {"epoch": -1}, 0.0

    def set_epoch(self, epoch):
        self.settings["epoch"] = epoch
        self.shift += random.random()

    def __getitem__(self, index):
        return torch.tensor([self.settings["epoch"], self.shift])


@pytest.mark.parametrize("wrap", [lambda d: d, lambda d: ConcatDataset([Subset(d, range(64))])])
def test_set_epoch_reaches_every_worker_and_a_resumed_run(wrap):
    alone = batches(IndexedSplit(wrap(KnowsEpoch())))
    assert [{row[0] for row in batch} for batch in alone] == [{step // 4} for step in range(12)]
    assert batches(IndexedSplit(wrap(KnowsEpoch())), workers=2) == alone
    assert batches(IndexedSplit(wrap(KnowsEpoch())), start=9) == alone[9:]


def test_a_validation_set_that_is_cut_from_it_does_not_follow_the_epochs():
    splits = from_datasets(KnowsEpoch()).splits
    assert batches(splits["train"])[-1][0][0] == 3
    ((_, batch),) = splits["val"].eval_batches(Plan(0, 16, 16))
    assert batch.unique(dim=0).tolist() == [[-1, 0]]


def shuffles_itself(size, seed=0):
    return Subset(curve.Curve(size, seed), np.random.default_rng().permutation(size).tolist())


def test_ranks_that_build_different_data_are_refused(start):
    words = [*TRAIN, "--config-dir", CONF, *curve.overrides(data=shuffles_itself), "run_dir=run"]
    assert (
        "Rank 1 has built other data than rank 0" in start(*words, "trainer.gpus=2").ends(2).output
    )
