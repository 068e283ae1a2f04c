"""However the samples are read, they are those that a seed for each one gives."""

import hashlib
import multiprocessing
import os
import random
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from hydra.utils import instantiate
from torch.utils.data import Dataset, Subset

from instep import Plan
from instep.loading.indexed import IndexedSplit
from instep.loading.workers import keeping_workers
from instep.runner.config import hydra_private
from tests import kit
from tests.helpers import assert_same_run, fit_tiny, read_notes

pytestmark = pytest.mark.thorough

SIZE, BATCH, STEPS = 200, 20, 12


def forked_draw(index):
    with torch.random.fork_rng(devices=[]):
        return torch.rand(()).item()


def draws_and_reseeds(index):
    value = np.random.rand()
    np.random.seed(0)
    return value


def fails_without_its_seed(index):
    if index % 90 == 89 and torch.initial_seed() not in OWN_SEEDS[index]:
        raise ValueError(torch.rand(()))
    return 0.0


DRAWS = {
    "nothing": lambda index: 0.0,
    "torch": lambda index: torch.rand(()).item(),
    "numpy": lambda index: np.random.normal(),
    "random": lambda index: random.gauss(),
    "all three": lambda index: torch.rand(()).item() + np.random.rand() + random.random(),
    "rarely": lambda index: random.random() if index % 70 == 69 else 0.0,
    "another one rarely": lambda i: torch.rand(()).item() + (i % 70 == 69 and np.random.rand()),
    "initial_seed": lambda index: np.random.default_rng(torch.initial_seed()).random(),
    "fork_rng": forked_draw,
    "reseeds": draws_and_reseeds,
    "fails": fails_without_its_seed,
}


class Drawing(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return [index, self.draw(index)]


class AtOnce(Drawing):
    alone = together = 0

    def __getitem__(self, index):
        self.alone += 1
        return super().__getitem__(index)

    def __getitems__(self, indices):
        self.together += len(indices)
        return [[index, self.draw(index)] for index in indices]


class Pads(Drawing):
    def __getitems__(self, indices):
        return [[index, float(max(indices))] for index in indices]


class Collates(Drawing):
    def __getitems__(self, indices):
        return {"index": indices}


class Shifted(Drawing):
    """It inherits a `__getitems__` that knows nothing of its `__getitem__`."""

    __getitems__ = Subset(Drawing(DRAWS["nothing"]), range(SIZE)).__getitems__

    def __getitem__(self, index):
        return [index, 1.0]


DATASETS = {name: Drawing(draw) for name, draw in DRAWS.items()}
DATASETS |= {f"at once, {name}": AtOnce(DRAWS[name]) for name in ("nothing", "torch", "rarely")}
DATASETS |= {kind.__name__: kind(DRAWS["nothing"]) for kind in (Pads, Collates, Shifted)}


def mixes(samples):
    return samples, torch.rand(()).item(), np.random.rand(), random.random()


def seed_of(*parts):
    """As the first release had it."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


def plainly(dataset, purpose, places, indices):
    samples = []
    for place, index in zip(places, indices, strict=True):
        seed = seed_of("sample", *purpose, int(place))
        random.seed(seed)
        np.random.seed(seed % 2**32)
        torch.manual_seed(seed)
        samples.append(dataset[int(index)])
    return mixes(samples)


ORDER = np.concatenate(list(islice(Plan(3, BATCH, 1).train_indices(SIZE, 0), STEPS + 8)))
OWN_SEEDS = {index: {seed_of("sample", "evaluate", index)} for index in range(SIZE)}
for _place, _index in enumerate(ORDER):
    OWN_SEEDS[_index].add(seed_of("sample", "train", 3, _place))


@pytest.mark.parametrize(("rank", "ranks", "workers"), [(0, 1, 0), (1, 2, 0), (0, 1, 2)])
@pytest.mark.parametrize("name", DATASETS)
def test_samples_and_what_collate_draws_are_those_of_the_slow_way(name, rank, ranks, workers):
    dataset, plan = DATASETS[name], Plan(3, BATCH, 16, 1, workers, rank=rank, world_size=ranks)
    split = IndexedSplit(dataset, collate=mixes)
    for step, (batch,) in enumerate(islice(split.train_batches(plan, 0), STEPS)):
        places = np.arange(step * BATCH, (step + 1) * BATCH).reshape(ranks, -1)[rank]
        assert batch == plainly(dataset, ("train", 3), places, ORDER[places])
    expected = [plainly(dataset, ("evaluate",), each, each) for each in plan.eval_indices(SIZE)]
    assert [batch for _, batch in split.eval_batches(plan)] == expected


def test_after_the_first_samples_getitems_reads_all_and_the_transform_still_applies():
    dataset = AtOnce(DRAWS["nothing"])
    split = IndexedSplit(dataset, np.arange(SIZE)[::-1], lambda sample: -sample[0])
    batches = [batch for _, batch in split.eval_batches(Plan(0, 1, 40))]
    assert torch.cat(batches).tolist() == list(range(1 - SIZE, 1))
    assert (dataset.alone, dataset.together) == (40, 32 + 160)


def test_only_the_generators_in_use_are_seeded():
    split = IndexedSplit(DATASETS["numpy"], collate=mixes)
    list(split.eval_batches(Plan(0, 1, 40)))
    assert split.quick.is_trusted and len(split.quick.seeded) == 1


def test_a_partial_from_the_config_costs_no_more_than_a_plain_one():
    collate = {"_target_": "torch.stack", "_partial_": True, "dim": 1}
    section = {"_target_": "builtins.dict", "collate": collate}
    made = hydra_private.as_plain_partial(instantiate(section)["collate"])
    assert type(made) is partial and made([torch.zeros(3)] * 2).shape == (3, 2)


class NotesItsWorker(kit.Points):
    def __getitem__(self, index):
        point, label, index = super().__getitem__(index)
        return point, label, index, os.getpid()


class NotesWorkers(kit.Scripted):
    def evaluate(self, batch):
        kit.note("workers", step=int(self.steps_done), worker=int(batch[3][0]))
        return super().evaluate(batch[:3])


@pytest.mark.slow
def test_later_validations_start_no_workers_and_none_outlives_the_run(inject):
    words = [f"data.{name}._target_={__name__}.NotesItsWorker" for name in ("val", "test")]
    words += [f"task._target_={__name__}.NotesWorkers", "data.test=null", "+data.val.noisy=true"]
    words += ["data.eval_batch_size=40", "trainer.max_steps=30"]
    notes, others = inject(), set(multiprocessing.active_children())
    fit_tiny("four", *words, "data.num_workers=4")
    validated = [note for note in read_notes(notes, "workers") if note["step"]]
    assert len(validated) == 9 and len({note["worker"] for note in validated}) == 3
    assert set(multiprocessing.active_children()) <= others
    fit_tiny("none", *words)
    assert_same_run("four", "none")


def test_a_pass_that_is_cut_short_does_not_shift_the_next():
    split, plan = IndexedSplit(range(50)), Plan(0, 1, 10, num_workers=2)
    with keeping_workers():
        for _ in range(2):
            next(split.eval_batches(plan))
            assert torch.cat([b for _, b in split.eval_batches(plan)]).tolist() == list(range(50))
