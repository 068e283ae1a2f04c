"""Looking at the data never fails a run, and no sample leaves a score on a guess."""

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import default_collate

from instep import Mean, Rows, Task, evaluate, fit, load_config
from instep.data.datasets import from_datasets
from instep.loading import probes
from instep.loading.identity.probed import Positions
from tests import curve
from tests.curve import Curve, Regress, train


class Fussy:
    @property
    def __array_interface__(self):
        raise RuntimeError("not now")


def cyclic():
    sample = []
    sample += [sample] * 100
    return sample


ODD = {
    "a class": lambda: Curve,
    "sparse": lambda: torch.sparse_coo_tensor([[0], [1]], [1.0], (200_000, 200_000)),
    "expanded": lambda: torch.zeros(()).expand(200_000, 200_000),
    "broadcast": lambda: np.broadcast_to(0.0, (200_000, 200_000)),
    "meta": lambda: torch.zeros(3, device="meta"),
    "a lock": threading.Lock,
    "an error": Fussy,
    "a cycle": cyclic,
}


@pytest.mark.parametrize("name", ODD)
def test_any_sample_can_be_recorded_and_known_again(name):
    samples = [(torch.tensor([float(index)]), ODD[name]()) for index in range(3)]
    described = Positions(samples).describe(None)
    assert Positions(samples).is_same(described)
    assert not Positions(samples[::-1]).is_same(described)


def test_sparse_matrices_are_told_apart():
    one, other = (torch.eye(3).roll(shift, 0).to_sparse_csr() for shift in (0, 1))
    assert probes.content(one) != probes.content(other)


def molecules(first):
    return [(f"{'C' * n}/C=C/{'N' * (n % 40)}", n % 2) for n in range(first, first + 30)]


def with_files(folder):
    Path(folder).mkdir()
    for number in range(30):
        Path(folder, f"{number}.jpg").touch()
    return [(f"{folder}/{number}.jpg", number % 2) for number in range(30)]


def with_edges(shift):
    return [(torch.full([9], float(n)), torch.tensor([n, n + shift])) for n in range(30)]


def with_a_lock(_):
    return [(torch.full([9], float(number)), threading.Lock()) for number in range(30)]


def test_an_older_record_that_took_a_molecule_for_a_path_still_knows_its_data():
    samples = [(torch.tensor([float(n)]), text) for n, (text, _) in enumerate(molecules(0))]
    old = Positions([(tensor, text.rpartition("/")[2]) for tensor, text in samples]).describe(None)
    del old["version"], old["is_whole"]
    assert Positions(samples).is_same(old)


# ---- PyTorch Geometric


def graphs(size=60):
    from torch_geometric.data import Data, InMemoryDataset

    generator, listed = torch.Generator().manual_seed(0), []
    for number in range(size):
        nodes, label = 3 + number % 4, min(number % 4, 2)
        edges = torch.randint(nodes, (2, 5), generator=generator)
        features = torch.randn(nodes, 4, generator=generator) + label
        listed.append(Data(features, edges, y=torch.tensor([label])))
    dataset = InMemoryDataset()
    dataset.data, dataset.slices = dataset.collate(listed)
    return dataset


class Convolves(nn.Module):
    def __init__(self, num_classes):
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.layer = GCNConv(4, num_classes)

    def forward(self, batch):
        from torch_geometric.nn import global_mean_pool

        return global_mean_pool(self.layer(batch.x, batch.edge_index), batch.batch)


class ClassifiesGraphs(Task):
    def loss(self, batch):
        return Mean.of(F.cross_entropy(self.model(batch), batch.y, reduction="none"))


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch_geometric needs TorchScript")
def test_graphs_are_cut_by_class_trained_and_scored_again():
    val = from_datasets(graphs(), val_fraction=0.2, test_fraction=0).splits["val"]
    assert graphs().y[val.indices].bincount().tolist() == [3, 3, 6]

    words = ["data=dataset", "data.batch_size=8", "logger=none", "trainer.max_steps=4"]
    config = load_config([*words, "trainer.device=cpu", "run_dir=run"])
    config.data.train = {"_target_": curve.path(graphs)}
    config.data.collate = {
        "_target_": "torch_geometric.data.Batch.from_data_list",
        "_partial_": True,
    }
    config.model, config.task = ({"_target_": curve.path(t)} for t in (Convolves, ClassifiesGraphs))
    run = fit(config)
    assert run.model.layer.out_channels == 3
    assert evaluate(run).metrics["test/loss"] == run.metrics["test/loss"]


# ---- The index of a prediction


class Labels(Regress):
    def evaluate(self, batch):
        return {"loss": self.loss(batch), "label": Rows(batch[1][:, 0])}


def largest_first(samples):
    return default_collate(sorted(samples, key=lambda sample: -sample[1]))


@pytest.mark.slow
def test_a_prediction_has_an_index_only_where_that_is_known(capsys):
    run = train(task=Labels, collate=largest_first)
    assert list(evaluate(run).predictions[0]) == ["label"]
    assert "data.eval_batch_size=1" in capsys.readouterr().err
    rows = evaluate(run, ["data.eval_batch_size=1"]).predictions
    labels = Curve(23, seed=1).targets[[int(row["index"]) for row in rows], 0]
    assert [float(row["label"]) for row in rows] == labels.tolist()
