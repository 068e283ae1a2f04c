"""Datasets as users write them. Every contender reads the same one."""

from functools import cache
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset, default_collate

ROWS, WIDTH = 25_600, 64


class Rows(Dataset):
    def __init__(self) -> None:
        random = torch.Generator().manual_seed(0)
        self.inputs = torch.randn(ROWS, WIDTH, generator=random)
        self.labels = self.inputs[:, :10].argmax(1)

    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.inputs[index], self.labels[index]


class Pictures(Dataset):
    """Does what torchvision's FashionMNIST does for each sample."""

    def __init__(self, images: Tensor, labels: Tensor, augment: bool) -> None:
        from torchvision import transforms

        steps = [transforms.RandomCrop(28, 2), transforms.RandomHorizontalFlip()] if augment else []
        steps += [transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
        self.images, self.labels, self.transform = images, labels, transforms.Compose(steps)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        picture = Image.fromarray(self.images[index, 0].numpy())
        return self.transform(picture), int(self.labels[index])


@cache
def table() -> Any:
    """The same rows in a Hugging Face table, which has `__getitems__`."""
    import datasets

    rows = Rows()
    columns = {"inputs": rows.inputs.numpy(), "label": rows.labels.numpy()}
    return datasets.Dataset.from_dict(columns).with_format("torch")


def as_pair(samples: list) -> tuple[Tensor, Tensor]:
    batch = default_collate(samples)
    return tuple(batch.values() if isinstance(batch, dict) else batch)
