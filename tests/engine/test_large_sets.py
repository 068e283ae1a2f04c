"""The order of a set of over ten million samples is computed, not stored."""

from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import Plan
from instep.engine import data
from instep.utils import seeding
from instep.utils.permutation import permuted
from tests import curve, kit
from tests.helpers import checkpoint, read_notes

pytestmark = pytest.mark.thorough


@given(st.integers(1, 3000), st.integers(0, 99))
def test_every_index_comes_once(size, key):
    assert sorted(permuted(np.arange(size), size, key)) == list(range(size))


@given(st.integers(1, 9000), st.integers(1, 5000), st.integers(0, 30))
def test_each_epoch_visits_each_sample_once_from_any_step(more, batch_size, start):
    size, plan = batch_size + more, Plan(3, batch_size, 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(data, "LARGE_SET", 0)
        steps = size // batch_size
        batches = np.stack(list(islice(plan.train_indices(size, 0), 2 * steps + start + 1)))
        assert np.array_equal(next(plan.train_indices(size, start)), batches[start])
    for epoch in batches[: 2 * steps].reshape(2, -1):
        assert len(set(epoch)) == steps * batch_size and 0 <= epoch.min() <= epoch.max() < size


def test_the_order_is_well_mixed_and_never_changes():
    size = 2 * 10**9
    first, other = (permuted(np.arange(20_000), size, "order", 0, epoch) / size for epoch in (0, 1))
    for one, two in (
        (first[:-1], first[1:]),
        (first, other),
        (first, np.linspace(0, 0.999, 20_000)),
    ):
        counts = np.histogram2d(one, two, 10, [(0, 1)] * 2)[0]
        assert ((counts - 200) ** 2 / 200).sum() < 160  # chi-squared with 99 degrees of freedom
    assert next(Plan(0, 3, 1).train_indices(size, 10**9)).tolist() == [
        1424864200,
        1242884862,
        173679424,
    ]


class Endless(curve.Curve):
    def __init__(self, size, seed=0):
        self.size, self.seed = size, seed

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        inputs = torch.tensor([index % prime / prime for prime in (9973, 997, 97, 7)]) + self.seed
        return inputs, inputs[:1], index


class Noting(curve.Regress):
    def loss(self, batch):
        if self.training:
            kit.note("seen", indices=batch[2].tolist())
        return super().loss(batch)


def test_two_billion_samples_train_and_resume():
    large = {"data": Endless, "task": Noting}
    curve.assert_resumes_exactly("data.train.size=2_000_000_000", **large)
    assert checkpoint("whole")["data"]["order"] == "keyed permutation"


def test_a_stored_run_keeps_the_order_that_it_began_with(inject):
    size, large = 10_000_001, {"data": Endless, "task": Noting}
    curve.train(f"data.train.size={size}", "trainer.max_steps=4", **large)
    saved = checkpoint("run")
    del saved["data"]["order"]  # as in the first release
    torch.save(saved, "run/checkpoints/last.pt")
    notes = inject()
    for steps in (6, 8):
        curve.train(f"data.train.size={size}", f"trainer.max_steps={steps}", **large)
    seen = [index for note in read_notes(notes, "seen") for index in note["indices"]]
    assert seen == seeding.generator("order", 0, 0).permutation(size)[40:80].tolist()
