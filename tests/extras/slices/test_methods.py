"""New methods have the same bits on any number of ranks."""

import pytest

from tests.cookbook import LBFGS, METHODS, assert_as_plain, plain_loop, settings
from tests.curve import error_of
from tests.data.test_samplers import LISTED
from tests.helpers import assert_same_run

pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("sliced-methods")]
PLAIN = {name: listed for name, (listed, _) in METHODS.items()}
NOISY = {
    f"{name}-noisy": [*PLAIN[name], "+model.dropout=0.3"]
    for name in ("sam", "sharp_contrast", "fixmatch", "moco")
}
NOISY |= {"noise": settings("GradientNoise"), "lbfgs": LBFGS, "sampled": settings("SAM", LISTED)}


def sliced(on_ranks, ranks):
    calls = {name: [*listed, "trainer.slices=4"] for name, listed in (PLAIN | NOISY).items()}
    return on_ranks("sliced-methods", ranks, calls)


@pytest.mark.parametrize("name", PLAIN | NOISY)
def test_three_ranks_have_the_bits_of_one(on_ranks, name):
    one, three = sliced(on_ranks, 1), sliced(on_ranks, 3)
    assert (error_of(one, name), error_of(three, name)) == (None, None)
    assert_same_run(three / name, one / name)
    if name in METHODS:
        assert_as_plain(one / name, plain_loop(METHODS[name][1]))
