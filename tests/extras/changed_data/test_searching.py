"""No sample leaves a score on a guess."""

import pytest

from instep.extras.changed_data.datasets import search
from instep.loading.identity.probed import Positions
from tests.data.test_any_sample import molecules, with_a_lock, with_edges, with_files


@pytest.mark.parametrize(
    ("make", "trained", "new"),
    [(molecules, 0, 40), (with_files, "cats", "dogs"), (with_edges, 1, 2), (with_a_lock, 0, 1)],
)
def test_a_sample_that_is_only_like_a_training_sample_is_scored(make, trained, new):
    described = Positions(make(trained)).describe(None)
    assert search(Positions(make(new)), described, None).positions == []


def test_a_molecule_that_was_trained_on_is_found():
    described = Positions(molecules(0)).describe(None)
    assert search(Positions(molecules(28)), described, None).positions == [0, 1]
