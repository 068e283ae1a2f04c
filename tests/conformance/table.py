"""Models, optimizers, schedulers and batch types, written as for a plain loop: none knows us."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.optim import SGD, AdamW, lr_scheduler
from torch.utils.data import default_collate

from tests.curve import Curve, mlp

# ---- Losses. Each gives a total and a count.


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().sum(), len(batch[1])


def on_rare_labels(model, batch):
    """Most ranks' shares have no label, and some whole batches have none."""
    inputs, targets = batch
    known = inputs[:, 0] > 1.2
    if not known.any():
        return torch.zeros(()), 0
    return squared_error(model, (inputs[known], targets[known]))


def through_a_mean(model, batch):
    """As with a Hugging Face model's loss: the mean of no labels is NaN."""
    labels = torch.where(batch[0][:, 0] > 0.8, (batch[1][:, 0] > 0).long(), -100)
    count = (labels >= 0).sum()
    return F.cross_entropy(
        model(batch[0]).expand(-1, 2) * labels.new_tensor([1, -1]), labels
    ) * count, count


def with_numpy_count(model, batch):
    return squared_error(model, batch)[0], np.prod(batch[1].shape)


def language_model_loss(model, batch):
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    count = (labels[:, 1:] >= 0).sum()
    return model(**batch, labels=labels).loss * count, count


# ---- Models


def timm_model():
    import timm

    size = {"img_size": 2, "patch_size": 1, "embed_dim": 8, "depth": 1, "num_heads": 2}
    model = timm.create_model("vit_tiny_patch16_224", in_chans=1, num_classes=1, **size)
    return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), model)


def hugging_face_model():
    """Its embedding is tied to its output layer, and it arrives in eval mode."""
    from transformers import LlamaConfig, LlamaForCausalLM

    size = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=16, num_hidden_layers=1, tie_word_embeddings=True, **size)
    return LlamaForCausalLM(config).eval()


class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(3, dtype=torch.cfloat))
        self.out = nn.Linear(4, 1)

    def forward(self, inputs):
        return self.out(torch.fft.irfft(torch.fft.rfft(inputs) * self.modes))


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.EmbeddingBag(40, 3, sparse=True), nn.Linear(3, 1)

    def forward(self, inputs):
        return self.out(self.table((inputs.abs() * 8).long()))


class OnAGraph(nn.Linear):
    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("neighbours", torch.eye(4).roll(1, 0).to_sparse())

    def forward(self, inputs):
        return super().forward(torch.sparse.mm(self.neighbours, inputs.T).T)


class SteadyLazyLinear(nn.LazyLinear):
    """Its initial weights do not depend on when they are drawn."""

    def reset_parameters(self):
        if self.weight.__class__ is nn.Parameter and self.bias is not None:
            self.weight.data.copy_(torch.arange(self.weight.numel()).view_as(self.weight).sin() / 2)
            self.bias.data.zero_()


def lazy():
    return nn.Sequential(SteadyLazyLinear(5), nn.Tanh(), SteadyLazyLinear(1))


def tied():
    model = mlp()
    model.insert(3, nn.Linear(6, 6))
    model[3].weight = model[2].weight
    return model


def transposed():
    model = mlp()
    model[0].weight = nn.Parameter(torch.randn(4, 6).T)
    return model


class Growing(nn.Linear):
    """One buffer grows, one starts as None, one appears later, and its extra state is NumPy's."""

    def __init__(self):
        super().__init__(4, 1)
        self.register_buffer("history", torch.empty(0))
        self.register_buffer("first_bias", None)
        self.passes = np.zeros(1, np.int16)

    def forward(self, inputs):
        if self.training:
            self.passes += 1
            self.history = torch.cat([self.history, self.bias.detach()])
            if self.first_bias is None:
                self.first_bias = self.bias.detach().clone()
                self.register_buffer("first_weight", self.weight.detach().clone())
        if self.first_bias is None:
            return super().forward(inputs)
        shift = self.history.mean() - self.first_bias + self.first_weight.sum()
        return super().forward(inputs) + shift / int(self.passes[0])

    def get_extra_state(self):
        return {"passes": self.passes}

    def set_extra_state(self, state):
        self.passes = state["passes"].copy()


class Merging(nn.Linear):
    """As in loralib: `eval()` adds the adapter to the frozen weight, and `train()` takes it out."""

    def __init__(self):
        super().__init__(4, 1)
        self.weight.requires_grad_(False)
        self.adapter, self.merged = nn.Parameter(torch.randn(1, 4)), False
        self.eval()

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, inputs):
        return super().forward(inputs) + (0 if self.merged else inputs @ self.adapter.T)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.GRU(1, 3), nn.Linear(3, 1)

    def forward(self, packed):
        return self.out(self.rnn(packed)[1][0])


# ---- Optimizers


def prodigy(parameters):
    from prodigyopt import Prodigy

    return Prodigy(parameters, d0=1e-3)


def schedule_free(parameters):
    from schedulefree import AdamWScheduleFree

    return AdamWScheduleFree(parameters, lr=0.02)


def lookahead(parameters):
    from timm.optim import Lookahead

    return Lookahead(AdamW(parameters, lr=0.02), k=3)


def madgrad(parameters):
    from timm.optim import MADGRAD

    return MADGRAD(parameters, lr=0.02)


def adafactor_without_a_rate(parameters):
    from transformers import Adafactor

    return Adafactor(parameters, lr=None)


class Hoarder(torch.optim.Optimizer):
    """Keeps state everywhere but in the usual place, and changes its own learning rate."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})
        self.calls, self.velocity, self.dice = 0, {}, np.random.default_rng(0)

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            group["lr"] *= self.dice.uniform(0.8, 1)
            for weight in group["params"]:
                self.velocity[weight] = 0.9 * self.velocity.get(weight, 0) + weight.grad
                state = self.state[weight]  # torch's load_state_dict would make this a float
                state["flip"] = ~state.get("flip", torch.tensor(False))
                weight -= group["lr"] * self.velocity[weight] * (1 + state["flip"] / self.calls)


def sparse_and_dense(model):
    return [
        (model.table.parameters(), partial(torch.optim.SparseAdam, lr=0.05)),
        (model.out.parameters(), partial(AdamW, lr=0.02)),
    ]


# ---- Batches


@dataclass(frozen=True)
class Pair:
    inputs: torch.Tensor
    targets: torch.Tensor


class Movable:
    def __init__(self, samples):
        self.inputs, self.targets = default_collate(samples)

    def to(self, device):
        self.inputs, self.targets = self.inputs.to(device), self.targets.to(device)


def as_dataclass(samples):
    return Pair(*default_collate(samples))


def by_attribute(model, batch):
    return squared_error(model, (batch.inputs, batch.targets))


def as_packed_sequence(samples):
    rows = [inputs[: 2 + int(inputs[0] > 0) * 2, None] for inputs, _ in samples]
    return pack_sequence(rows, enforce_sorted=False), default_collate(samples)[1]


def as_batch_encoding(samples):
    from transformers import BatchEncoding

    inputs = default_collate(samples)[0]
    mask = torch.arange(4) < 2 + (inputs[:, :1] > 0) * 2
    return BatchEncoding({"input_ids": (inputs.abs() * 4).long(), "attention_mask": mask.long()})


class WithGaps(Curve):
    def __getitem__(self, index):
        return None if index % 3 or 4 <= index < 8 else super().__getitem__(index)


MOMENTUM, ADAMW = partial(SGD, lr=0.05, momentum=0.9), partial(AdamW, lr=0.02)


@dataclass(frozen=True)
class Case:
    model: Callable = mlp
    optimizer: Callable = MOMENTUM
    optimizers: Callable | None = None  # from the model to pairs of parameters and an optimizer
    scheduler: Callable | None = None
    loss: Callable = squared_error
    collate: Callable = default_collate
    data: type = Curve
    workers: int = 0
    thaw: tuple[str, int] | None = None  # this module trains only after so many steps

    def new_model(self):
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return self.model()


CASES = {
    "timm": Case(timm_model),
    "hugging_face": Case(
        hugging_face_model, loss=language_model_loss, collate=as_batch_encoding, workers=1
    ),
    "complex": Case(Fourier, ADAMW),
    "sparse": Case(Lookup, partial(SGD, lr=0.1)),
    "sparse_adam": Case(Lookup, optimizers=sparse_and_dense),
    "sparse_buffer": Case(OnAGraph),
    "lazy": Case(lazy, ADAMW),
    "tied": Case(tied),
    "transposed": Case(transposed, ADAMW),
    "growing_buffers": Case(Growing),
    "merging": Case(Merging),
    "thawing": Case(optimizer=ADAMW, thaw=("0", 5)),
    "thawing_at_the_resume": Case(thaw=("2", 4)),
    "thawing_before_the_resume": Case(thaw=("0", 2)),
    "prodigy": Case(optimizer=prodigy),
    "schedule_free": Case(optimizer=schedule_free),
    "lookahead": Case(optimizer=lookahead, scheduler=partial(lr_scheduler.StepLR, step_size=5)),
    "madgrad": Case(optimizer=madgrad),
    "adafactor": Case(optimizer=adafactor_without_a_rate),
    "hoarder": Case(optimizer=Hoarder),
    "dampening": Case(optimizer=partial(SGD, lr=0.05, momentum=0.9, dampening=0.5)),
    "one_cycle": Case(
        optimizer=ADAMW, scheduler=partial(lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=8)
    ),
    "rare_labels": Case(loss=on_rare_labels),
    "mean_of_nothing": Case(loss=through_a_mean),
    "numpy_count": Case(loss=with_numpy_count),
    "dataclass": Case(loss=by_attribute, collate=as_dataclass, workers=1),
    "object_with_to": Case(loss=by_attribute, collate=Movable, workers=1),
    "packed_sequence": Case(Recurrent, collate=as_packed_sequence, workers=1),
    "none_samples": Case(data=WithGaps, workers=1),
}
