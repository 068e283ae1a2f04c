"""The code of docs/methods.md, further methods, and each one again as a plain loop."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

from instep import Mean, Phase, Task, fit, gather, load_config, load_run
from instep.tasks.classify import Classify
from tests import ROOT
from tests.curve import overrides
from tests.helpers import CONF, assert_same_run, checkpoint, largest_gap

RECIPES = re.findall(r"```python\n(.*?)```", (ROOT / "docs/methods.md").read_text(), re.S)
book = {"__name__": __name__}
for recipe in RECIPES:
    exec(recipe, book)
globals().update(book)  # so that a config can name them

SIZE, STEPS, LR = 13, 6, 0.2  # a batch is the whole set, so a plain loop need not know its order


class Blobs(Dataset):
    classes = ("a", "b", "c")

    def __init__(self, size, seed=0):
        self.targets = torch.arange(size) % 3
        noise = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.inputs = noise + F.one_hot(self.targets, 4)

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index], self.targets[index]


def net(dropout=0.0, norm=False):
    between = [nn.BatchNorm1d(6)] * norm + [nn.Dropout(dropout)]
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), *between, nn.Linear(6, 3))
    dice = torch.Generator().manual_seed(5)
    for weight in model.parameters():
        weight.data = torch.randn(weight.shape, generator=dice) / 2
    return model


def settings(task, *extra):
    """For `experiment=curve`."""
    own = [f"data.train.size={SIZE}", f"data.batch_size={SIZE}", f"+optimizer.lr={LR}"]
    own += [f"trainer.max_steps={STEPS}", f"task._target_={__name__}.{task}"]
    return overrides(*own, *extra, model=net, data=Blobs, optimizer=torch.optim.SGD)


def each(logits, labels):
    return F.cross_entropy(logits, labels, reduction="none")


# ---- Tasks beyond the book


class Plain(Classify):
    pass


class Sums(Task):
    """Terms of unequal counts, one that a single sample has, one that none has, and a penalty."""

    def loss(self, batch):
        logits = self.model(batch[0])
        errors, rare = each(logits, batch[1]), batch[0][:, 0] == Blobs(SIZE).inputs[4, 0]
        terms = [Mean.of(errors), 0.5 * Mean.of(errors[batch[1] == 0]), Mean.of(errors[errors < 0])]
        penalty = 0.01 * self.model[0].weight.square().sum()
        return sum(terms) - Mean.of(logits[rare].tanh()) * torch.tensor(0.3) + penalty


class WarmsUp(Classify):
    """Its second term begins in the second step."""

    def loss(self, batch):
        loss, (inputs, labels) = super().loss(batch), batch
        if self.steps_done >= 1:
            loss = loss + Mean.of(self.model(inputs)[labels != 1].square())
        return loss


class Contrast(Task):
    """Two calls of `gather` with a gradient, in a loss of two terms."""

    def loss(self, batch):
        one, other = (F.normalize(self.model(each)) for each in (batch[0], batch[0].flip(1)))
        paired = (one * other).sum(1)
        there, back = (a @ gather(b).T for a, b in ((one, other), (other, one)))
        return Mean.of(there.logsumexp(1) - paired) + Mean.of(back.logsumexp(1) - paired)


class SharpContrast(Contrast):
    gradients = book["SAM"].gradients


class TwoPhases(Classify):
    """SAM for the first layer, and then a plain step for the last."""

    def phases(self):
        first, last = self.model[0], self.model[-1]
        sam = Phase(first.parameters(), gradients=lambda backward: self.sam(first, backward))
        return [sam, Phase(last.parameters())]

    sam = staticmethod(book["SAM"].gradients)


class Balances(Classify):
    """Reads norms into Python and into a buffer, and branches on a sum."""

    def __init__(self, model):
        super().__init__(model)
        self.register_buffer("norms", torch.zeros(()))

    def gradients(self, backward):
        backward()
        balance(self.model, self.norms)


def balance(model, norms):
    norms += model[0].weight.grad.norm()
    for weight in model.parameters():
        weight.grad *= 0.3 / (norms + weight.grad.norm().item()) if weight.grad.sum() > 0.01 else 1


class SmallMoCo(book["MoCo"]):
    def __init__(self, model):
        super().__init__(model, 3, 2 * SIZE)
        self.queue = torch.ones(2 * SIZE, 3) / 3**0.5


class DistilFromTheStart(book["Distil"]):
    def __init__(self, model, total_steps):
        Classify.__init__(self, model)
        self.teacher, self.total_steps = net().requires_grad_(False).eval(), total_steps


# ---- The same, in plain PyTorch. Each leaves `.grad`, and returns its loss


def grads(loss, weights):
    return torch.autograd.grad(loss, list(weights))


def leave(weights, gradients):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = gradient


def of_loss(loss_of):
    def step(model, x, y, kept):
        (loss := loss_of(model, x, y, kept)).backward()
        return loss

    return step


def sharp(loss_of, part=lambda model: model):
    def step(model, x, y, kept):
        loss, moved = loss_of(model, x, y, kept), copy.deepcopy(model)
        slope = grads(loss, part(model).parameters())
        norm = torch.cat([each.flatten() for each in slope]).norm()
        for weight, gradient in zip(part(moved).parameters(), slope, strict=True):
            weight.data += 0.05 * gradient / norm
        leave(part(model).parameters(), grads(loss_of(moved, x, y, kept), part(moved).parameters()))
        return loss

    return step


def entropy(model, x, y, kept):
    return F.cross_entropy(model(x), y)


def pcgrad(model, x, y, kept):
    losses = F.cross_entropy(model(x), y), model(x).square().mean()
    a, b = (torch.cat([g.flatten() for g in grads(loss, model.parameters())]) for loss in losses)
    if a @ b < 0:
        a, b = a - (a @ b) / (b @ b) * b, b - (a @ b) / (a @ a) * a
    parts = (a + b).split([weight.numel() for weight in model.parameters()])
    leave(model.parameters(), map(torch.Tensor.view_as, parts, model.parameters()))
    return losses[0]


def balanced(model, x, y, kept):
    loss = of_loss(entropy)(model, x, y, kept)
    balance(model, kept.setdefault("norms", torch.zeros(())))
    return loss


def two_phases(model, x, y, kept):
    loss = sharp(entropy, lambda model: model[0])(model, x, y, kept)
    torch.optim.SGD(model[0].parameters(), LR).step()
    model.zero_grad()
    leave(model[-1].parameters(), grads(entropy(model, x, y, kept), model[-1].parameters()))
    return loss


def adversarial(model, x, y, kept):
    (slope,) = grads(entropy(model, x := x.clone().requires_grad_(), y, kept), [x])
    return entropy(model, x, y, kept) + entropy(model, x + 0.03 * slope.sign(), y, kept)


def distil(model, x, y, kept):
    soft = F.cross_entropy(model(x) / 4, (net()(x).detach() / 4).softmax(1))
    return entropy(model, x, y, kept) + 16 * (1 - kept["step"] / STEPS) * soft


def sums(model, x, y, kept):
    some = F.cross_entropy(model(x[y == 0]), y[y == 0])
    penalty = 0.01 * model[0].weight.square().sum()
    return entropy(model, x, y, kept) + 0.5 * some - 0.3 * model(x[4]).tanh().mean() + penalty


def warms_up(model, x, y, kept):
    second = model(x[y != 1]).square().mean() if kept["step"] >= 1 and (y != 1).any() else 0
    return entropy(model, x, y, kept) + second


def contrast(model, x, y, kept):
    logits, own = F.normalize(model(x)) @ F.normalize(model(x.flip(1))).T, torch.arange(len(x))
    return F.cross_entropy(logits, own) + F.cross_entropy(logits.T, own)


def triplets(model, x, y, kept):
    far = [[(a - b).square().sum() for b in model(x)] for a in model(x)]
    hinges = []
    for row, label in zip(map(torch.stack, far), y, strict=True):
        hinges.append((row[y == label].max() - row[y != label].min() + 0.2).relu())
    return torch.stack(hinges).mean()


def moco(model, x, y, kept):
    slow = kept.setdefault("slow", net().requires_grad_(False))
    if kept["step"]:
        for old, new in zip(slow.parameters(), model.parameters(), strict=True):
            old.data = 0.99 * old + 0.01 * new.detach()
    queue = kept.get("queue", torch.ones(2 * SIZE, 3) / 3**0.5)
    queries, keys = F.normalize(model(x)), F.normalize(slow(x.flip(1)))
    kept["queue"] = torch.cat([keys, queue[:SIZE]])
    logits = torch.cat([(queries * keys).sum(1, True), queries @ queue.T], 1)
    return F.cross_entropy(logits / 0.2, torch.zeros_like(y))


def fixmatch(model, x, y, kept):
    unlabelled = Blobs(20, 7).inputs
    confidence, guesses = model(unlabelled).detach().softmax(1).max(1)
    sure = confidence > 0.4
    strong = unlabelled[sure].flip(1) * 0.8
    return entropy(model, x, y, kept) + entropy(model, strong, guesses[sure], kept)


UNLABELLED = [
    f"+data.train_unlabelled={{_target_:{__name__}.Blobs,size:20,seed:7}}",
    "+data.batch_sizes.unlabelled=20",
]
# By name: the overrides, and the plain step.
METHODS = {
    "sam": (settings("SAM"), sharp(entropy)),
    "pcgrad": (settings("PCGrad"), pcgrad),
    "balances": (settings("Balances"), balanced),
    "adversarial": (settings("Adversarial"), of_loss(adversarial)),
    "distil": (settings("DistilFromTheStart"), of_loss(distil)),
    "moco": (settings("SmallMoCo"), of_loss(moco)),
    "triplets": (settings("Triplets"), of_loss(triplets)),
    "fixmatch": (settings("FixMatch", *UNLABELLED), of_loss(fixmatch)),
    "sums": (settings("Sums"), of_loss(sums)),
    "warms_up": (settings("WarmsUp"), of_loss(warms_up)),
    "contrast": (settings("Contrast"), of_loss(contrast)),
    "sharp_contrast": (settings("SharpContrast"), sharp(contrast)),
    "two_phases": (settings("TwoPhases"), two_phases),
}
# The other two overflow at the first loss scale, so that fp16 skips a step of theirs.
IN_FP16 = [name for name in METHODS if name not in ("moco", "triplets")]


def plain_loop(step, batches=None, clip=None):
    """The last weights, and each step's loss."""
    model, data, kept, losses = net(), Blobs(SIZE), {}, []
    optimizer = torch.optim.SGD(model.parameters(), LR)
    for kept["step"], indices in enumerate(batches or [slice(None)] * STEPS):
        optimizer.zero_grad()
        losses.append(step(model, *data[indices], kept).item())
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict(), losses


def plain_lbfgs():
    model, (x, y) = net(), Blobs(SIZE)[:]
    optimizer = torch.optim.LBFGS(model.parameters(), LR, max_iter=2)

    def closure():
        optimizer.zero_grad()
        return of_loss(entropy)(model, x, y, {})

    losses = [optimizer.step(closure).item() for _ in range(STEPS)]
    return model.state_dict(), losses


LBFGS = settings("Plain", "optimizer._target_=torch.optim.LBFGS", "+optimizer.max_iter=2")


def assert_as_plain(folder, expected, tolerance=2e-5):
    weights, losses = expected
    history = load_run(folder).history
    name = next(key for key in history[0] if re.fullmatch(r"train/(phase0/)?loss", key))
    assert [line[name] for line in history] == pytest.approx(losses, abs=tolerance)
    assert largest_gap(checkpoint(folder)["model"], weights) < tolerance
    assert largest_gap(net().state_dict(), weights) > 0.03


def run(listed, folder="run"):
    return fit(load_config([*listed, f"run_dir={folder}"], CONF))


def assert_resumes_exactly(listed):
    run(listed, "whole")
    for _ in range(3):  # each takes a step
        run([*listed, "trainer.max_time=0.0001s"], "broken")
    assert 0 < checkpoint("broken")["step"] < STEPS
    run(listed, "broken")
    assert_same_run("broken", "whole")
