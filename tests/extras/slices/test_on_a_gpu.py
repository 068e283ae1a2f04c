import pytest
import torch

from tests import curve
from tests.helpers import ON_GPU, assert_same_run

pytestmark = pytest.mark.gpu


class KeepsATensor(curve.Regress):
    def __init__(self, model):
        super().__init__(model)
        self.state = {}

    def loss(self, batch):
        scale = self.state.setdefault("scale", batch[0].new_ones(4))
        self.state = {"scale": scale * 0.9} if self.training else self.state
        return super().loss((batch[0] * scale, batch[1]))

    def get_extra_state(self):
        return self.state | {"on the CPU": torch.ones(2)}

    def set_extra_state(self, state):
        assert state["on the CPU"].is_cpu
        self.state = {k: v for k, v in state.items() if k == "scale"}


def test_extra_state_reaches_the_gpu_of_each_rank(on_ranks):
    settings = [*ON_GPU, "trainer.slices=2", "trainer.max_steps=4", "trainer.precision=fp32"]
    calls = {"run": curve.overrides(*settings, task=KeepsATensor)}
    runs = on_ranks("slices-on-gpu", 2, calls, sharing_a_gpu=True)
    assert curve.error_of(runs, "run") is None
    curve.train(*settings, task=KeepsATensor)
    assert_same_run(runs / "run", "run")
