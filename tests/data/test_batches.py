"""Any batch reaches the device, and looking at the data before training leaves no trace."""

import os
from collections import OrderedDict, namedtuple
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import Dataset, default_collate

from instep import Plan, Sum
from instep.data.datasets import from_datasets
from tests.conformance import table
from tests.curve import Curve, Regress, train
from tests.helpers import GPU

Named = namedtuple("Named", "inputs text")


@dataclass(frozen=True, slots=True)
class Nested:
    parts: list
    size: int = field(init=False, default=3)


def nested(samples):
    inputs = default_collate(samples)[0]
    inner = OrderedDict(named=Named(inputs, "text"), space=SimpleNamespace(inputs=inputs))
    return Nested([inner, table.Movable(samples), np.ones(2)])


def leaves_of_nested(batch):
    inner, movable, array = batch.parts
    assert (batch.size, inner["named"].text, type(array)) == (3, "text", np.ndarray)
    return [inner["named"].inputs, inner["space"].inputs, movable.inputs]


def leaves_of_packed(batch):
    assert batch[0].batch_sizes.device.type == "cpu", "torch needs them there"
    return [batch[0].data, batch[0].sorted_indices, batch[1]]


KINDS = {
    "BatchEncoding": (table.as_batch_encoding, lambda b: [b.input_ids, b["attention_mask"]]),
    "dataclass": (table.as_dataclass, lambda batch: [batch.inputs, batch.targets]),
    "PackedSequence": (table.as_packed_sequence, leaves_of_packed),
    "to() in place": (table.Movable, lambda batch: [batch.inputs, batch.targets]),
    "nested": (nested, leaves_of_nested),
}
DEVICES = ["meta", pytest.param(f"{GPU}:0", marks=pytest.mark.gpu)]


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_reaches_the_device_as_what_it_was(kind, workers, device):
    collate, leaves = KINDS[kind]
    expected = collate([Curve(6)[index] for index in range(3)])
    split = from_datasets(Curve(6), val=Curve(6), collate=collate).splits["val"]
    plan = Plan(0, 3, 3, num_workers=workers, device=torch.device(device))
    (_, evaluated), (trained,) = next(split.eval_batches(plan)), next(split.train_batches(plan, 0))
    for batch in (evaluated, trained):
        assert {leaf.device for leaf in leaves(batch)} == {plan.device}
        assert type(batch) is type(expected) or isinstance(expected, tuple)
    assert [leaf.shape for leaf in leaves(evaluated)] == [leaf.shape for leaf in leaves(expected)]
    if device != "meta":
        torch.testing.assert_close(leaves(evaluated), leaves(expected), check_device=False)


def test_a_batch_that_lacks_a_sample_reaches_the_device_too():
    def read_only(samples):
        return MappingProxyType({"inputs": default_collate(samples)[0]})

    split = from_datasets(Curve(6), val=table.WithGaps(4), collate=read_only).splits["val"]
    ((size, batch),) = split.eval_batches(Plan(0, 4, 4, device=torch.device("meta")))
    assert size == 2 and batch.kept == [True, False, False, True]
    assert batch.batch["inputs"].is_meta


class Records(Dataset):
    """Opens its file at the first read, so that each worker has its own offset."""

    file = None

    def __init__(self, size, seed=0):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.file is None:
            self.file, self.opener = Path("records").open("rb", buffering=0), os.getpid()  # noqa: SIM115
        self.file.seek(index)
        wrong = self.file.read(1)[0] != index or self.opener != os.getpid()
        return torch.ones(4), torch.ones(1), wrong


class CountsWrongReads(Regress):
    def __init__(self, model, input_shape):
        assert input_shape == [4]
        super().__init__(model)

    def loss(self, batch):
        return {"loss": super().loss(batch), "wrong": Sum(batch[2].sum())}


@pytest.mark.slow
def test_no_look_at_the_data_opens_a_file_that_workers_inherit():
    Path("records").write_bytes(bytes(range(96)))
    cut = ["data.val=null", "data.num_workers=2"]  # so that all splits share one object
    parts = {"task": CountsWrongReads, "model": table.lazy}
    run = train(f"data.train._target_={__name__}.Records", *cut, **parts)
    wrong = [v for line in (*run.history, run.metrics) for k, v in line.items() if "wrong" in k]
    assert wrong == [0] * 12
