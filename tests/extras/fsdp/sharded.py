"""Models and tasks for the tests of `trainer.strategy=fsdp`."""

import copy
import gc

import torch
import torch.nn.functional as F
from torch import nn

from instep import Callback, Mean, Phase, Rows
from instep.extras.fsdp import whole_weights
from tests import curve, kit

FSDP = "trainer.strategy=fsdp"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(7, 10), nn.Linear(10, 7)

    def forward(self, stream):
        return (stream + self.down(self.up(stream).tanh())).view(-1, 7)


class Deep(nn.Module):
    """No size divides by the ranks. It has a tied weight, a scalar and values drawn late."""

    def __init__(self):
        super().__init__()
        self.entry, self.exit = nn.Linear(8, 7), nn.Linear(8, 7)
        self.exit.weight = self.entry.weight
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.head = nn.Linear(7, 3)
        self.one_row = nn.Parameter(torch.randn(1, 3))
        self.temperature = nn.Parameter(torch.ones(()))
        self.order, self.gain = torch.randperm(7), float(torch.rand(()))
        self.register_buffer("shift", torch.randn(7), persistent=False)
        kit.note("built", hollow=self.head.weight.is_meta)

    def forward(self, points, skipped=()):
        stream = self.entry(points)[:, self.order] * self.gain + self.shift
        for number, block in enumerate(self.blocks):
            if number not in skipped:
                stream = block(stream).mul_(0.9)  # in place, on a view
        return (self.head(stream + self.exit(points)) + self.one_row) * self.temperature


class Generates(kit.Weighted):
    """Each batch calls the model another number of times, and so does `score`."""

    def __init__(self, model, room=None):
        super().__init__(model)
        self.room = room

    def phases(self):
        whole_weights.room = REAL_ROOM if self.room is None else lambda device: self.room
        return super().phases()

    def evaluate(self, batch):
        points, weight = batch[0], self.model.head.weight
        for _ in range(int(batch[2][0]) % 3):
            points = points + self.model(points).sum(1, keepdim=True).tanh()
        kit.note("kind", kind=type(weight).__name__)
        return {**super().evaluate(batch), "last": Rows(points[:, 0])}

    def score(self, rows):
        return {
            **super().score(rows),
            "generated": rows["last"].sum(),
            "probe": self.model(torch.ones(1, 8)).sum(),
        }


REAL_ROOM = whole_weights.room


class ChangesInValidation(Generates):
    def evaluate(self, batch):
        self.model.head.weight.data[0].zero_()
        return super().evaluate(batch)


class TwoPhases(kit.Weighted):
    """Each loss reaches the other phase's weights too, and a moving average follows both."""

    def __init__(self, model):
        super().__init__(model)
        self.average = copy.deepcopy(model).requires_grad_(False)

    def phases(self):
        first = list(self.model.blocks[:2].parameters())
        rest = [w for w in self.model.parameters() if not any(w is other for other in first)]
        return [Phase(first), Phase(rest)]

    def after_step(self):
        for average, latest in zip(self.average.parameters(), self.model.parameters(), strict=True):
            average.lerp_(latest, 0.1)


class Meddles(Callback):
    """Reads gradients, copies the model, and changes a weight in another way on each rank."""

    def on_step(self, task, step):
        task.model.blocks[1].up.weight.data.mul_(0.9 + kit.rank())
        twin = copy.deepcopy(task.model)
        gradient = task.model.blocks[0].up.weight.grad
        return {"gradient": gradient.norm(), "probe": twin(torch.ones(1, 8)).sum()}


class CountsBytes(kit.Weighted):
    """Notes this rank's share of the weights, and any tensor that is as large as a whole one."""

    def after_step(self):
        weights = list(self.parameters())
        held = sum(getattr(w, "to_local", w.detach)().numel() for w in weights)
        shapes = {w.shape for w in weights if w.ndim == 2 and len(w) > 1}
        whole = [
            list(each.shape)
            for each in gc.get_objects()
            if type(each) in (torch.Tensor, nn.Parameter) and each.shape in shapes
            if not each.is_meta and each.untyped_storage().nbytes() >= each.nbytes
        ]
        kit.note("held", share=held / sum(w.numel() for w in weights), whole=whole)


class Misbehaves(kit.Scripted):
    def __init__(self, model, how, step=1):
        super().__init__(model)
        self.how, self.step = how, step
        self.kept = [model.head.weight]
        if how == "hook":
            model.head.weight.register_hook(torch.neg)
        if how == "dtypes":
            model.blocks[0].up.double()

    def loss(self, batch):
        model, points = self.model, batch[0].requires_grad_()
        how = self.how if self.training and self.steps_done + 1 >= self.step else None
        skipped = {"skips": [kit.rank()], "one skips": [1] * kit.rank(), "all skip": [1]}
        logits = model(points, skipped.get(how, ()))
        match how:
            case "stale":
                logits = logits + self.kept[0].sum()
            case "clamps":
                model.head.weight.data.clamp_(-0.01, 0.01)
            case "rebinds":
                model.head.weight.data = model.head.weight.data.clone()
            case "reaches in":
                logits = logits + model.blocks[0].up(points[:, :7])[:, :3]
            case "penalty":
                total = F.cross_entropy(logits, batch[1], reduction="sum")
                penalty = model.blocks[0].up.weight.square().sum().full_tensor()
                return Mean(total + penalty, len(points))
            case "autograd":
                torch.autograd.grad(logits.sum(), points, create_graph=True)
        return Mean.of(F.cross_entropy(logits, batch[1], reduction="none"))


class WritesToShards(kit.Weighted):
    def __init__(self, model, how):
        super().__init__(model)
        self.how = how

    def after_step(self):
        weight = self.model.head.weight
        match self.how if self.steps_done == 7 else None:
            case "assigns data":
                weight.data = weight.data * 0.5
            case "zeroes a row":
                weight[0].zero_()
            case "sets a row":
                weight.data[1] = 0
            case "scales rows":
                weight[:2].detach()[:, 1:].mul_(0.5)
            case "harmless":
                weight[:, 2:].mul_(weight[0].sum())
                weight.data.t().clamp_(-0.2, 0.2)


class Recurrent(nn.Module):
    """Its first weight is a scalar, and its biases are marked."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(()))
        self.lstm, self.head = nn.LSTM(2, 5, batch_first=True), nn.Linear(5, 3)
        self.head.bias.is_frozen = True

    def forward(self, points):
        self.lstm.flatten_parameters()
        with torch.autocast("cpu", enabled=False):  # a CPU has no LSTM in fp16
            states, _ = self.lstm(points.view(-1, 4, 2))
        return self.head(states[:, -1]) * self.temperature


class ReadsMarks(kit.Weighted):
    def phases(self):
        return [Phase([w for w in self.parameters() if not getattr(w, "is_frozen", False)])]


class Experts(nn.Module):
    """Each rank uses another expert, so the gradients have equal sizes and must not be added."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(8, 3) for _ in range(3))

    def forward(self, points):
        return self.experts[kit.rank()](points)


class NeedsItsValues(Deep):
    def __init__(self):
        super().__init__()
        self.gain = self.head.weight.std().item()


def deep(*extra, task=kit.Weighted, model=Deep):
    """Plain SGD, and no dropout, so that any number of ranks must agree."""
    targets = [f"task._target_={curve.path(task)}", f"model._target_={curve.path(model)}"]
    settings = ["experiment=tiny", "model=bare", "optimizer=sgd", "schedule=constant"]
    settings.append("schedule.warmup_steps=0")
    return [*settings, "optimizer.lr=0.02", "trainer.max_steps=10", *targets, FSDP, *extra]
