"""A checkpoint that was written always opens again."""

import enum
import random
from collections import defaultdict, deque
from pathlib import Path

import numpy as np
import pytest
import torch

from instep import Refused, RunFailed
from instep.utils import checkpoint_file
from tests.curve import Regress, train
from tests.helpers import checkpoint

VALUES = [
    np.arange(6, dtype=np.uint16).reshape(2, 3)[::-1],
    np.array(["a", "bc"]),
    np.float32(0.1),
    Path("a/b"),
    {1, 2},
    deque([1.5, 2.5], maxlen=3),
    defaultdict(list, a=[1]),
    b"bytes",
    torch.Size([2]),
    torch.float16,
    1j,
]


def through_a_file(value):
    checkpoint_file.write(Path("file.pt"), {"value": [value]})
    torch.load("file.pt", weights_only=True)
    return checkpoint_file.read(Path("file.pt"))["value"][0]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_as_it_was(value):
    back = through_a_file(value)
    assert type(back) is type(value) and repr(back) == repr(value)


def test_numpy_numbers_become_pythons():
    back = through_a_file({np.int64(1): np.float64(0.1), "v": torch.__version__, "b": np.True_})
    assert repr(back) == repr({1: 0.1, "v": str(torch.__version__), "b": True})


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (random.Random(1), random.Random.random),
        (np.random.RandomState(1), np.random.RandomState.rand),
        (np.random.default_rng(1), np.random.Generator.random),
        (torch.Generator(), lambda generator: torch.rand((), generator=generator)),
    ],
)
def test_a_generator_goes_on_where_it_was(generator, draw):
    draw(generator)
    back = through_a_file(generator)
    assert draw(back) == draw(generator)


class Stage(enum.IntEnum):
    FIRST = 1


@pytest.mark.parametrize("value", [Stage.FIRST, defaultdict(lambda: 1), {Stage.FIRST: 1}, len])
def test_any_other_value_is_named_and_nothing_is_written(value):
    with pytest.raises(Refused, match=r"value\[0\] is a \w+, which a checkpoint cannot hold"):
        through_a_file(value)
    assert not Path("file.pt").exists()


class Staged(Regress):
    def __init__(self, model, after):
        super().__init__(model)
        self.after = after

    def get_extra_state(self):
        return {"stage": Stage.FIRST if self.steps_done >= self.after else None}

    def set_extra_state(self, state):
        pass


@pytest.mark.slow
def test_a_task_is_refused_at_the_start_or_keeps_its_earlier_checkpoint():
    with pytest.raises(Refused, match=r"_extra_state\.stage is a Stage"):
        train("+task.after=0", task=Staged)
    assert not Path("run").exists()
    with pytest.raises(RunFailed, match=r"Step 8 was not saved.*stage is a Stage"):
        train("+task.after=6", task=Staged)
    assert checkpoint("run")["step"] == 4
