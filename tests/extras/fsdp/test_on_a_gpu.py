import pytest

from tests import curve
from tests.helpers import ON_GPU, checkpoint, largest_gap

pytestmark = pytest.mark.gpu


def test_two_ranks_give_the_weights_of_one_process(on_ranks):
    settings = [*ON_GPU, "trainer.precision=fp32"]
    calls = {"run": curve.overrides(*settings, "trainer.strategy=fsdp")}
    runs = on_ranks("fsdp-on-gpu", 2, calls, sharing_a_gpu=True)
    assert curve.error_of(runs, "run") is None
    curve.train(*settings)
    assert largest_gap(checkpoint(runs / "run")["model"], checkpoint("run")["model"]) < 1e-4
