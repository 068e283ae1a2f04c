"""The work that every contender gets, and the clock that times it."""

import os
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import Dataset, TensorDataset

from instep import Schedule
from instep.data import fashion_mnist
from instep.data.image_folder import image_folder
from instep.loading.images import to_float
from instep.models.cnn import CNN
from instep.models.mlp import MLP
from instep.models.torchvision_model import TorchvisionModel

from . import own_data

OWN_DATASETS = ("rows", "crops", "table")
LR, WEIGHT_DECAY = 1e-3, 0.01
FASHION_TRAIN = 57_000  # what data=fashion_mnist trains on


@dataclass(frozen=True)
class Work:
    model: str
    shape: tuple[int, ...]
    batch_size: int
    warmup: int  # steps before the clock starts
    steps: int
    device: str = "cpu"
    source: str = "synthetic"  # or "fashion", one of OWN_DATASETS, or a folder of images
    augment: bool = False
    workers: int | None = None  # of a DataLoader; None: the peers get whole batches

    def build_model(self) -> nn.Module:
        torch.manual_seed(0)
        if self.model == "mlp":
            return MLP(list(self.shape), 10)
        if self.model == "cnn":
            return CNN(list(self.shape), 10, dropout=0.0).to(self.device)
        return TorchvisionModel(self.model, 10).to(self.device)

    def tensors(self) -> tuple[Tensor, Tensor]:
        if self.source == "fashion":
            images, labels = fashion()
            return to_float(images).to(self.device), labels.to(self.device)
        return tuple(t.to(self.device) for t in synthetic(self.shape, self.batch_size).tensors)

    def samples(self) -> Dataset:
        """The data a sample at a time, as a DataLoader usually gets it."""
        if self.source in OWN_DATASETS:
            return own_dataset(self.source)
        if self.source == "fashion":
            return own_data.Pictures(*fashion(), self.augment)
        split = image_folder(self.source, size=self.shape[1]).splits["train"]
        return torch.utils.data.Subset(split.dataset, split.indices)


def own_dataset(name: str) -> Dataset:
    if name == "crops":
        return own_data.Pictures(*fashion(), augment=True)
    return own_data.Rows() if name == "rows" else own_data.table()


def fashion_root() -> Path:
    return Path(os.environ["FASHION_MNIST"])


@cache
def fashion() -> tuple[Tensor, Tensor]:
    (images, labels), _ = fashion_mnist.read(fashion_root())
    return torch.tensor(images[:FASHION_TRAIN]), torch.tensor(labels[:FASHION_TRAIN]).long()


def synthetic(shape: tuple[int, ...], batch_size: int) -> TensorDataset:
    return _synthetic(tuple(shape), batch_size)


@cache
def _synthetic(shape: tuple[int, ...], batch_size: int) -> TensorDataset:
    """Noise on ten patterns, with a third of the labels wrong so that the loss levels off."""
    random = torch.Generator().manual_seed(0)
    size = batch_size * (200 if shape[1] < 100 else 16)
    classes, wrong = torch.randint(10, (2, size), generator=random)
    images = torch.randn(10, *shape, generator=random)[classes]
    images += torch.randn(images.shape, generator=random)
    return TensorDataset(images, torch.where(torch.arange(size) % 3 == 0, wrong, classes))


def write_photos(folder: Path, count: int) -> None:
    """Fashion-MNIST blown up to JPEGs of a photograph's size, in class folders."""
    images, labels = fashion()
    for number in range(count):
        path = folder / str(int(labels[number])) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(images[number, 0].numpy()).resize((320, 240)).convert("RGB").save(path)


class Clock:
    """Every contender calls `tick` before each step, and runs one step past the timed ones."""

    def __init__(self, work: Work) -> None:
        self.work, self.times = work, []
        self.total = work.warmup + work.steps + 1

    def tick(self, steps_done: int) -> None:
        if steps_done in (self.work.warmup, self.total - 1):
            if self.work.device == "cuda":
                torch.cuda.synchronize()
            self.times.append(time.perf_counter())

    def milliseconds_per_step(self) -> float:
        return (self.times[1] - self.times[0]) / self.work.steps * 1000


class Ticking(Schedule):
    """A constant schedule: it is the one thing that our loop asks before every step."""

    clock: Clock

    def factor(self, steps_done: int, total: int) -> float:
        Ticking.clock.tick(steps_done)
        return 1.0
