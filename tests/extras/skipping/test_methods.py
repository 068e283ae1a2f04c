"""A step with several gradients is skipped as a whole."""

import pytest

from tests import cookbook
from tests.cookbook import STEPS, plain_loop, settings
from tests.curve import error_of, path, weights
from tests.helpers import largest_gap, summary


class Poisoned(cookbook.SAM):
    """In the third step, one sample's loss is NaN. So SAM moves all weights to NaN."""

    def loss(self, batch):
        inputs, labels = batch
        is_bad = (inputs[:, :1] == cookbook.Blobs(13).inputs[4, 0]) & (self.steps_done == 2)
        return super().loss((inputs.masked_fill(is_bad, float("nan")), labels))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.thorough)])
def test_weights_that_the_method_has_moved_come_back(on_ranks, ranks):
    listed = settings("SAM", f"task._target_={path(Poisoned)}", "trainer.skip_nonfinite=1")
    runs = on_ranks("skipped-sam", ranks, {"run": listed})
    assert error_of(runs, "run") is None and summary(runs / "run")["step"] == STEPS
    expected, _ = plain_loop(cookbook.sharp(cookbook.entropy), [slice(None)] * (STEPS - 1))
    assert largest_gap(weights(runs / "run"), expected) < 1e-5
