"""The tests' own data, model and tasks. Faults come from here, never from a switch in src/.

The variable FAULT holds one as JSON, so that a broken and an unbroken run have the same config.
What a rank sees goes to the folder in NOTES.
"""

import ctypes
import json
import os
import random
import resource
import signal
import time
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from instep import Mean, Rows, Task


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def note(name, **facts):
    if "NOTES" in os.environ:
        with Path(os.environ["NOTES"], f"{name}.{os.getpid()}").open("a") as file:
            file.write(json.dumps({"rank": rank(), "pid": os.getpid(), **facts}) + "\n")


def fault(what, step=None):
    """Whether this fault is due on this rank."""
    wish = json.loads(os.environ.get("FAULT", "{}"))
    if "in turn" in wish:  # each of these faults happens once
        done = sum(
            len(p.read_text().splitlines()) for p in Path(os.environ["NOTES"]).glob("fault.*")
        )
        wish = [*wish["in turn"], {}][done]
    if wish.get("what") != what or wish.get("rank", rank()) != rank():
        return False
    if step is not None and step != wish.get("step", step):
        return False
    if wish.get("once") and any(Path(os.environ["NOTES"]).glob("fault.*")):
        return False
    note("fault", what=what, step=step)
    return True


def dawdle(what, step):
    """From the fault's step on, slows down so that a test has time to act."""
    wish = json.loads(os.environ.get("FAULT", "{}"))
    waiting = not Path(os.environ.get("NOTES", ""), "hurry").exists()
    if wish.get("what") == what and step >= wish.get("step", 0) and waiting:
        note("dawdling", step=step)
        time.sleep(wish.get("seconds", 0.3))


class Points(Dataset):
    """Three classes of points. `noisy` augments them from all three global generators."""

    def __init__(self, size, seed=0, noisy=False):
        if fault("slow data"):
            time.sleep(5)
        if fault("slow start"):
            sleep_for_ever()
        generator = torch.Generator().manual_seed(seed)
        self.targets = torch.randint(3, (size,), generator=generator)
        self.points = torch.randn(size, 8, generator=generator) + F.one_hot(self.targets, 8)
        self.noisy = noisy

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        if self.noisy and fault("bad sample", index):
            raise KeyError("no such sample")
        noise = torch.randn(8) + np.random.normal() + random.random() if self.noisy else 0
        return self.points[index] + 0.1 * noise, self.targets[index], index


class Stream(IterableDataset):
    """`shares` gives each rank a number of samples. Without it, every reader gets all `size`."""

    def __init__(self, size, shares=None):
        self.points, self.shares = Points(size, noisy=True), shares

    def __iter__(self):
        indices = range(len(self.points))
        if self.shares:
            worker = get_worker_info()
            own = range(sum(self.shares[: rank()]), sum(self.shares[: rank() + 1]))
            indices = own[worker.id :: worker.num_workers] if worker else own
        return (self.points[index] for index in indices)


class Net(nn.Sequential):
    def __init__(self, plain=False):
        middle = [] if plain else [nn.BatchNorm1d(64), nn.Dropout(0.2)]
        super().__init__(nn.Linear(8, 64), *middle, nn.ReLU(), nn.Linear(64, 3))


class Scripted(Task):
    def loss(self, batch):
        points, labels, indices = batch
        step = int(self.steps_done) + 1
        note("seen", step=step, indices=indices.tolist())
        self.misbehave(step)
        losses = F.cross_entropy(self.model(points), labels, reduction="none")
        if fault("nan gradient", step):
            losses.register_hook(lambda gradient: gradient * torch.nan)
        return Mean.of(losses * torch.nan if fault("nan", step) else losses)

    def misbehave(self, step):
        dawdle("dawdle", step)
        if fault("raise", step):
            raise ValueError("the task's own mistake")
        if fault("kill", step):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault("freeze", step):
            os.kill(os.getpid(), signal.SIGSTOP)
        if fault("terminate", step):
            os.kill(os.getpid(), signal.SIGTERM)
        if fault("sleep", step):
            sleep_for_ever()
        if fault("keep the GIL", step):
            keep_the_gil()
        if fault("stray collective", step):
            dist.all_reduce(torch.zeros(3))
        limit = json.loads(os.environ.get("FAULT", "{}")).get("limit", 9000)  # bytes in a file
        if fault("full disk", step):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        if fault("die while saving", step):  # the write that passes the limit kills the process
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

    def evaluate(self, batch):
        points, labels, indices = batch
        dawdle("dawdle in validation", int(self.steps_done))
        logits = self.model(points)
        return {
            "loss": Mean.of(F.cross_entropy(logits, labels, reduction="none")),
            "accuracy": Mean.of(logits.argmax(1) == labels),
            "index": Rows(indices),
            "logit": Rows(logits[:, 0]),
        }

    def score(self, rows):
        if fault("score raises"):
            raise ArithmeticError("cannot score")
        if fault("slow score", int(self.steps_done)):
            time.sleep(5)
        if fault("endless score", int(self.steps_done)):
            sleep_for_ever()
        in_order = rows["index"].tolist() == list(range(len(rows["index"])))
        return {
            "median": rows["logit"].median(),
            "in_order": in_order,
            "distinct": len(rows["index"].unique()),
        }


def sleep_for_ever():
    time.sleep(3600)


def keep_the_gil():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    ctypes.PyDLL(None).sleep(3600)


class Opinionated(Scripted):
    """Each rank's validation loss follows its own list. Around saves, the ranks are out of step."""

    def __init__(self, model, losses, run_dir):
        super().__init__(model)
        self.losses, self.checkpoints = losses, Path(run_dir, "checkpoints")

    def evaluate(self, batch):
        step = int(self.steps_done)
        own = self.losses[rank()][step - 1]
        note("own", step=step, loss=own)
        return {"loss": Mean(torch.tensor(own * len(batch[0]), dtype=torch.float64), len(batch[0]))}

    def score(self, rows):
        return {}

    def loss(self, batch):
        if self.steps_done:
            steps = {
                p.name: torch.load(p, weights_only=True)["step"]
                for p in self.checkpoints.glob("*.pt")
            }
            note("files", step=int(self.steps_done), files=steps)
        return super().loss(batch)

    def get_extra_state(self):
        time.sleep(0.3 * (rank() == 1))  # rank 1 comes late to each save
        return SlowToPickle()

    def set_extra_state(self, state):
        pass


class SlowToPickle:
    def __reduce__(self):
        time.sleep(0.3)  # and rank 0 writes slowly
        return OrderedDict, ()


class Patchy(Scripted):
    """One parameter gets a gradient on rank 0 only."""

    def __init__(self, model):
        super().__init__(model)
        self.extra = nn.Parameter(torch.ones(()))

    def loss(self, batch):
        mean = super().loss(batch)
        return Mean(mean.total + self.extra**2, mean.count) if rank() == 0 else mean


class Weighted(Scripted):
    """Counts that differ from rank to rank, as tokens do, and are zero for some."""

    def loss(self, batch):
        points, labels, indices = batch
        note("seen", step=int(self.steps_done) + 1, indices=indices.tolist())
        weights = (indices % 4 == 0) * (indices % 7 + 1)
        losses = F.cross_entropy(self.model(points), labels, reduction="none")
        poison = torch.nan if fault("nan", int(self.steps_done) + 1) else 0
        return Mean((losses * (weights + poison)).sum(), weights.sum())
