"""What keeps a step out of a CUDA graph. Here the CPU stands for the device."""

import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from instep.extras.cuda_graph.step import changes_in_python, watch

CPU = torch.device("cpu")
HABITS = {
    "a number": (lambda: 0, lambda module: setattr(module, "own", 1)),
    "a dict": (lambda: {"n": 0}, lambda module: module.own.update(n=1)),
    "a list": (lambda: [0.5], lambda module: module.own.__setitem__(0, 0.25)),
    "an object": (lambda: SimpleNamespace(n=0), lambda module: setattr(module.own, "n", 1)),
    "an array": (lambda: np.zeros(10**5), lambda module: module.own.put(-1, 1)),
    "NumPy's generator": (np.random.default_rng, lambda module: module.own.beta(1, 1)),
    "Python's generator": (random.Random, lambda module: module.own.random()),
    "torch's generator": (torch.Generator, lambda module: torch.rand(1, generator=module.own)),
    "a new tensor": (lambda: [torch.ones(1)], lambda m: setattr(m, "own", [m.own[0] + 1])),
    "new memory": (lambda: torch.ones(1), lambda m: setattr(m.own, "data", m.own + 1)),
    "a thaw": (lambda: torch.ones(1), lambda module: module.own.requires_grad_()),
    "a lock": (threading.Lock, lambda module: setattr(module, "own", threading.Lock())),
}


@pytest.mark.parametrize("habit", HABITS)
def test_a_change_in_python_is_seen_and_named(habit):
    make, change = HABITS[habit]
    root = nn.Sequential(nn.Linear(1, 1))
    root[0].own = make()
    before = watch(root, [], CPU)
    assert changes_in_python(before) == []
    change(root[0])
    (name,) = changes_in_python(before)
    assert name.startswith("task.0.own")


def test_a_change_in_place_counts_only_for_a_tensor_on_another_device():
    root = nn.Linear(1, 1)
    root.own = torch.ones(1)
    here, elsewhere = (watch(root, [], torch.device(name)) for name in ("cpu", "cuda"))
    root.own.add_(1)
    assert (changes_in_python(here), changes_in_python(elsewhere)) == ([], ["task.own"])
