"""`data.sampler`, `data.batch_sampler` and `data.train_NAME`."""

import numpy as np
import pytest
import torch

from instep import Mean, Refused, Task
from tests import cookbook
from tests.cookbook import assert_as_plain, plain_loop, run, settings
from tests.curve import error_of, path, weights
from tests.helpers import assert_same_bits, largest_gap

dice = np.random.default_rng(0)
BATCHES = [[3, 1, 4, 1, 5], [9], [2, 6], [0, 5, 3, 8, 12, 7, 11], [10, 2, 7], [4]]


class Listed:
    """Two epochs of three batches, some with fewer samples than there are ranks."""

    def __init__(self, dataset):
        pass

    def set_epoch(self, epoch):
        self.first = epoch % 2 * 3

    def __iter__(self):
        return iter(BATCHES[self.first : self.first + 3])


class Numbered(cookbook.Blobs):
    """Its input is the sample's number, and a random number, as an augmentation draws."""

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), dice.random(), 0]), self.targets[index]


class SharesItsDice:
    def __init__(self, dataset):
        self.size = len(dataset)

    def __iter__(self):
        return (dice.choice(self.size, 5) for _ in range(4))


class Unseeded(SharesItsDice):
    def __iter__(self):
        yield np.random.default_rng().choice(self.size, 5)


class Watches(Task):
    seen = None

    def loss(self, batch):
        if self.training:
            Watches.seen[int(self.steps_done)] = batch
        return Mean.of(self.model((batch["train"] if isinstance(batch, dict) else batch)[0]))


def seen_with(*extra, folder="run"):
    Watches.seen = {}
    run(numbered(f"task._target_={path(Watches)}", *extra), folder)
    return list(Watches.seen.values())


def numbered(*extra):
    data = [f"data.train._target_={path(Numbered)}", "data.train.size=30", "data.batch_size=7"]
    return settings("Plain", *data, "optimizer.lr=0.01", *extra)


def numbers(batch):
    return batch[0][:, 0].int().tolist()


LISTED = f"+data.batch_sampler._target_={path(Listed)}"
P_BY_K = "+data.batch_sampler={_target_:tests.cookbook.PByK,p:2,k:4}"
CURRICULUM = "+data.sampler._target_=tests.cookbook.Curriculum"
RANDOM = "+data.sampler._target_=torch.utils.data.RandomSampler"
TORCHS = "+data.sampler={{_target_:torch.utils.data.{}}}".format
WEIGHTED = TORCHS("WeightedRandomSampler,weights:[1,0,3],num_samples:21")
OTHER = [f"+data.train_other={{_target_:{path(Numbered)},size:10}}", "+data.batch_sizes.other=4"]
SHUFFLING = {"p_by_k": P_BY_K, "curriculum": CURRICULUM, "random": RANDOM, "weighted": WEIGHTED}
SHUFFLING["dice"] = f"+data.batch_sampler._target_={path(SharesItsDice)}"


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.lengthy)])
def test_ranks_share_a_samplers_batches(on_ranks, ranks):
    calls = {name: numbered(sampler) for name, sampler in SHUFFLING.items()}
    calls |= {name: settings(name, LISTED) for name in ("Plain", "SAM", "Adversarial", "WarmsUp")}
    calls |= {"pieces": settings("Adversarial", LISTED, "trainer.accumulate=2")}
    runs = on_ranks("samplers", ranks, calls)
    assert {name: error_of(runs, name) for name in calls} == dict.fromkeys(calls)
    attacked = cookbook.of_loss(cookbook.adversarial)
    steps = {"Plain": cookbook.of_loss(cookbook.entropy), "SAM": cookbook.sharp(cookbook.entropy)}
    steps["WarmsUp"] = cookbook.of_loss(cookbook.warms_up)  # while a rank has no sample
    for name, step in (steps | {"Adversarial": attacked, "pieces": attacked}).items():
        assert_as_plain(runs / name, plain_loop(step, BATCHES))
    for name, sampler in SHUFFLING.items():  # with the same augmentation
        run(numbered(sampler), name)
        assert largest_gap(weights(runs / name), weights(name)) < 1e-5


def test_whole_tensors_are_sampled_too():
    tensors = f"data.train._target_={path(as_tensors)}"
    run(settings("Plain", LISTED, tensors))
    assert_as_plain("run", plain_loop(cookbook.of_loss(cookbook.entropy), BATCHES))


def as_tensors(size):
    return torch.utils.data.TensorDataset(*cookbook.Blobs(size)[:])


def test_p_by_k_batches_have_p_classes_of_k_samples():
    batches = seen_with(P_BY_K)
    assert all(labels.unique(return_counts=True)[1].tolist() == [4, 4] for _, labels in batches)
    assert len({tuple(numbers(batch)) for batch in batches}) == 6


def test_a_curriculum_hears_of_each_epoch():
    highest = [labels.max() for _, labels in seen_with(CURRICULUM)]
    assert max(highest[:2]) == 1 and max(highest[2:]) == 2


def test_a_sample_that_is_drawn_twice_is_augmented_anew():
    drawn = torch.cat([inputs for inputs, _ in seen_with(WEIGHTED)])
    assert set(drawn[:, 0].tolist()) == {0, 2} and len(drawn[:, 1].unique()) == len(drawn)


def test_the_order_follows_the_seed_and_not_the_workers():
    usual = seen_with(RANDOM)
    assert_same_bits(seen_with(RANDOM, "data.num_workers=2", folder="workers"), usual)
    assert numbers(seen_with(RANDOM, "seed=1", folder="seed")[0]) != numbers(usual[0])
    assert len({number for batch in usual[:4] for number in numbers(batch)}) == 28


@pytest.mark.parametrize(
    "extra", [[P_BY_K], [CURRICULUM], [LISTED], [*OTHER, RANDOM, "task._target_=" + path(Watches)]]
)
def test_a_resume_in_the_middle_of_an_epoch_is_exact(extra):
    Watches.seen = {}
    cookbook.assert_resumes_exactly(numbered(*extra))


def described(size):
    import pandas

    inner = Numbered(size)
    inner.lengths = pandas.Series(range(size), index=range(size, 0, -1))
    inner.by_class = {0: [0, 3]}
    return torch.utils.data.Subset(inner, range(size - 1, 4, -1))


class Inspects:
    def __init__(self, dataset):
        self.size = len(dataset)
        for index, (inputs, label) in enumerate(dataset):
            assert (dataset.lengths[index], dataset.labels[index]) == (inputs[0], label)
        with pytest.raises(AttributeError, match="as before"):
            dataset.by_class  # noqa: B018

    def set_epoch(self, epoch):
        self.allowed = range(self.size)

    def __len__(self):
        return len(self.allowed)

    def __iter__(self):
        return iter(self.allowed)


def test_a_sampler_sees_only_what_is_right_after_the_cut():
    pytest.importorskip("pandas")
    sampler = f"+data.sampler._target_={path(Inspects)}"
    batches = seen_with(f"data.train._target_={path(described)}", "data.val=null", sampler)
    assert numbers(batches[0]) == numbers(batches[3]) != list(range(29, 22, -1))


def negated(sample):
    return -sample[0], sample[1]


def test_each_training_set_has_its_own_size_order_and_transform():
    transform = f"+data.transforms.other={{_target_:{path(negated)},_partial_:true}}"
    batches = seen_with(*OTHER, transform)
    assert {(len(each["train"][0]), len(each["other"][0])) for each in batches} == {(7, 4)}
    assert_same_bits([each["train"] for each in batches], seen_with(folder="alone"))
    others = [numbers(each["other"]) for each in batches]
    assert len({*others[0], *others[1]}) == 8 and others[:2] != others[2:4]
    assert min(map(min, others)) == -9


class Yields:
    def __init__(self, dataset, batch):
        self.batch = list(batch)

    def __iter__(self):
        yield self.batch


@pytest.mark.parametrize(
    ("extra", "said"),
    [
        ([RANDOM, LISTED], "Take one out"),
        ([f"+data.batch_sampler._target_={path(Unseeded)}"], "each time"),
        ([f"+data.batch_sampler={{_target_:{path(Yields)},batch:[30]}}"], "has 30 samples"),
        ([f"+data.batch_sampler={{_target_:{path(Yields)},batch:[-1]}}"], "from -1"),
        ([f"+data.batch_sampler={{_target_:{path(Yields)},batch:[]}}"], "not empty"),
        ([f"+data.sampler._target_={path(Listed)}"], "no whole batch"),
        ([TORCHS("DistributedSampler,num_replicas:2,rank:0")], "shares each batch"),
        (["+data.batch_sizes.typo=4"], "no train_typo"),
        ([*OTHER, "data.batch_sizes.other=11"], "batch_sizes.other=10"),
    ],
)
def test_what_cannot_work_is_refused(extra, said):
    with pytest.raises(Refused, match=said):
        run(numbered(*extra))
