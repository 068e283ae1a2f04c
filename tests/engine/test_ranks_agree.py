"""Any number of ranks against one plain process, written out here."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import Dataset

from instep import fit, load_config
from instep.data import fashion_mnist
from tests import kit
from tests.helpers import (
    CONF,
    checkpoint,
    fit_tiny,
    largest_gap,
    read_notes,
    samples_by_step,
    summary,
)

STEPS, BATCH = 50, 127
OPTIMIZERS = {
    "sgd": (functools.partial(torch.optim.SGD, lr=0.05, momentum=0.9), 1e-5),
    "adamw": (functools.partial(torch.optim.AdamW, lr=1e-3, weight_decay=0.01), 1e-3),
}


@functools.cache
def fashion():
    (images, labels), _ = fashion_mnist.read(fashion_mnist.SAMPLE)
    return torch.tensor(images[:1000]) / 255, torch.tensor(labels[:1000]).long()


def numbered(size):
    return torch.utils.data.TensorDataset(*(t[:size] for t in fashion()), torch.arange(size))


class Sampled(Dataset):
    """The same samples, through a DataLoader."""

    def __init__(self, size):
        self.rows = numbered(size)
        self.targets = self.rows.tensors[1]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def mlp_run(optimizer, accumulate, *extra, source="numbered"):
    data = [
        f"++data.{k}={{_target_:{__name__}.{source},size:{n}}}"
        for k, n in (("train", 1000), ("val", 101))
    ]
    return [
        *("data=dataset", *data, "model=mlp", "task=scripted", "schedule=constant", "logger=none"),
        *(f"optimizer={optimizer}", f"data.batch_size={BATCH}", "data.eval_batch_size=8"),
        *(f"trainer.accumulate={accumulate}", f"trainer.max_steps={STEPS}", "trainer.val_every=50"),
        *("trainer.device=cpu", *extra),
    ]


CALLS = {f"{name}-{parts}": mlp_run(name, parts) for name in OPTIMIZERS for parts in (1, 3)}
CALLS["loader"] = mlp_run("sgd", 2, source="Sampled")
CALLS["weighted"] = mlp_run("sgd", 2, "task._target_=tests.kit.Weighted", "trainer.clip_norm=0.7")
CALLS["few"] = [
    "experiment=tiny",
    "data.val.size=2",
    "data.eval_batch_size=1",
    "trainer.max_steps=2",
]


@pytest.fixture(params=[1, 2, 3, pytest.param(8, marks=pytest.mark.lengthy)])
def ranks(request):
    return request.param


@pytest.fixture
def runs(on_ranks, ranks):
    return on_ranks("agree", ranks, CALLS)


@pytest.fixture(scope="module")
def initial(tmp_path_factory):
    """The weights before any update: a run whose learning rate is zero."""
    folder = tmp_path_factory.mktemp("initial")
    fit(load_config([*mlp_run("sgd", 1, "optimizer.lr=0"), f"run_dir={folder}"], CONF))
    return checkpoint(folder)["model"]


def plain_model(weights):
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    model.load_state_dict(dict(zip(model.state_dict(), weights.values(), strict=True)))
    return model


def plain_loop(weights, order, optimizer, reduce=lambda losses, _: losses.mean(), clip=None):
    (images, labels), model = fashion(), plain_model(weights)
    optimizer = optimizer(model.parameters())
    for step in range(1, STEPS + 1):
        indices = torch.tensor(order[step])
        optimizer.zero_grad()
        reduce(
            F.cross_entropy(model(images[indices]), labels[indices], reduction="none"), indices
        ).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


def order_of(runs, name):
    return samples_by_step(read_notes(runs / f"{name}-notes", "seen"))


def test_all_runs_see_the_samples_of_one_process(runs, on_ranks):
    alone = order_of(on_ranks("agree", 1, CALLS), "sgd-1")
    assert len({index for step in range(1, 8) for index in alone[step]}) == 7 * BATCH
    assert alone[1] != alone[8]
    for name in CALLS.keys() - {"few"}:
        assert order_of(runs, name) == alone


@pytest.mark.parametrize("name", ["sgd-1", "sgd-3", "adamw-1", "adamw-3", "loader"])
def test_the_weights_match_a_plain_loop(runs, initial, name):
    optimizer, tolerance = OPTIMIZERS["adamw" if "adamw" in name else "sgd"]
    expected = plain_loop(initial, order_of(runs, name), optimizer)
    assert largest_gap(checkpoint(runs / name)["model"], expected) < tolerance


@pytest.mark.parametrize("ranks", [2, pytest.param(8, marks=pytest.mark.lengthy)])
def test_a_mean_of_means_would_miss_that_tolerance(runs, initial, ranks):
    def mean_of_means(losses, _):
        return torch.stack([part.mean() for part in losses.tensor_split(ranks)]).mean()

    optimizer, tolerance = OPTIMIZERS["sgd"]
    wrong = plain_loop(initial, order_of(runs, "sgd-1"), optimizer, mean_of_means)
    assert largest_gap(checkpoint(runs / "sgd-1")["model"], wrong) > 10 * tolerance


def test_uneven_counts_and_clipping_give_the_gradient_of_one_process(runs, initial):
    def weighted(losses, indices):
        weights = (indices % 4 == 0) * (indices % 7 + 1)
        return (losses * weights).sum() / weights.sum()

    expected = plain_loop(
        initial, order_of(runs, "weighted"), OPTIMIZERS["sgd"][0], weighted, clip=0.7
    )
    assert largest_gap(checkpoint(runs / "weighted")["model"], expected) < 1e-5


def test_101_validation_samples_count_once_and_match_one_process(runs, ranks):
    images, labels = (tensor[:101] for tensor in fashion())
    with torch.no_grad():
        logits = plain_model(checkpoint(runs / "sgd-1")["model"])(images)
    expected = {
        "val/loss": F.cross_entropy(logits, labels).item(),
        "val/accuracy": (logits.argmax(1) == labels).sum().item() / 101,
        "val/median": logits[:, 0].median().item(),
        "val/samples": 101,
        "val/distinct": 101,
        "val/in_order": 1,
    }
    assert summary(runs / "sgd-1")["world_size"] == ranks
    assert summary(runs / "sgd-1")["metrics"] == pytest.approx(expected, rel=1e-5)


def test_fewer_samples_than_ranks_are_scored_too(runs):
    model, points = kit.Net().eval(), kit.Points(2, seed=1)
    model.load_state_dict(checkpoint(runs / "few")["model"])
    metrics = summary(runs / "few")["metrics"]
    assert (metrics["val/samples"], metrics["val/distinct"]) == (2, 2)
    assert metrics["val/loss"] == pytest.approx(
        F.cross_entropy(model(points.points), points.targets).item()
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_follows_fp32_closely_but_not_exactly(precision):
    settings = ["optimizer=sgd", "model.plain=true", "trainer.clip_norm=1", "trainer.max_steps=30"]
    fit_tiny("full", *settings)
    fit_tiny("low", *settings, f"trainer.precision={precision}")
    assert 0 < largest_gap(checkpoint("low")["model"], checkpoint("full")["model"]) < 0.03
    assert bool(checkpoint("low")["phases"][0]["scaler"]) == (precision == "fp16")


def test_fp16_skips_an_overflowing_step_and_halves_its_scale(inject):
    inject(what="nan gradient", step=1)
    run = fit_tiny("run", "trainer.precision=fp16", "optimizer=sgd", "trainer.max_steps=5")
    assert run.status == "finished"
    assert checkpoint("run")["phases"][0]["scaler"]["scale"] == 2**15
