"""New methods on sharded weights."""

import pytest
import torch

from tests import cookbook
from tests.cookbook import METHODS, assert_as_plain, plain_loop, run, settings
from tests.curve import error_of, path, weights
from tests.helpers import largest_gap

pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("sharded-methods")]


class NeedsAClosure(torch.optim.SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


def sharded(on_ranks):
    calls = {name: listed for name, (listed, _) in METHODS.items()}
    calls |= {f"{name}-pieces": [*listed, "trainer.accumulate=2"] for name, listed in calls.items()}
    closure = settings("Plain", f"optimizer._target_={path(NeedsAClosure)}")
    calls |= {"noise": settings("GradientNoise"), "closure": closure}
    return on_ranks(
        "sharded-methods", 2, {k: [*v, "trainer.strategy=fsdp"] for k, v in calls.items()}
    )


@pytest.mark.parametrize("suffix", ["", "-pieces"])
@pytest.mark.parametrize("name", METHODS)
def test_it_gives_a_plain_loops_weights(on_ranks, name, suffix):
    assert error_of(sharded(on_ranks), name + suffix) is None
    assert_as_plain(sharded(on_ranks) / (name + suffix), plain_loop(METHODS[name][1]))


def test_the_noise_is_that_of_one_process(on_ranks):
    assert error_of(sharded(on_ranks), "noise") is None
    run(settings("GradientNoise"))
    assert largest_gap(weights(sharded(on_ranks) / "noise"), weights("run")) < 1e-5


def test_an_optimizer_gets_its_closure(on_ranks):
    assert error_of(sharded(on_ranks), "closure") is None
    assert_as_plain(sharded(on_ranks) / "closure", plain_loop(cookbook.of_loss(cookbook.entropy)))
