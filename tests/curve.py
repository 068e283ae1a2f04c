"""A tiny regression, as the base for tests of ordinary PyTorch code: `experiment=curve`."""

import torch
from torch import nn
from torch.utils.data import Dataset

from instep import Mean, Task, fit, load_config
from tests.helpers import CONF, assert_same_run, checkpoint, read_notes


class Curve(Dataset):
    def __init__(self, size, seed=0):
        self.inputs = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.targets = self.inputs.sum(1, keepdim=True).cos()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


def mlp():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))


class Regress(Task):
    def loss(self, batch):
        return Mean.of((self.model(batch[0]) - batch[1]).square())


def path(target):
    return f"{target.__module__}.{target.__qualname__}"


def overrides(*extra, task=None, model=None, data=None, optimizer=None, collate=None):
    listed = ["experiment=curve"]
    listed += [f"task._target_={path(task)}"] if task else []
    listed += [f"model._target_={path(model)}"] if model else []
    listed += [f"data.{name}._target_={path(data)}" for name in ("train", "val") if data]
    listed += ["optimizer=bare", f"optimizer._target_={path(optimizer)}"] if optimizer else []
    listed += [f"data.collate={{_target_:{path(collate)},_partial_:true}}"] if collate else []
    return [*listed, *extra]


def train(*extra, folder="run", **parts):
    return fit(load_config([*overrides(*extra, **parts), f"run_dir={folder}"], CONF))


def assert_resumes_exactly(*extra, **parts):
    train(*extra, folder="whole", **parts)
    train(*extra, "trainer.max_steps=4", folder="broken", **parts)
    train(*extra, folder="broken", **parts)
    assert_same_run("broken", "whole")


def weights(folder):
    return checkpoint(folder)["model"]


def error_of(runs, name):
    """The one error that all ranks of a call of `on_ranks` raised."""
    (error,) = {note.get("error") for note in read_notes(runs / f"{name}-notes", "result")}
    return error
