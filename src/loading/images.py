"""Small images that live on the device as bytes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..engine.data import Data
from . import splitting
from .tensors import TensorSplit

Labelled = tuple[np.ndarray, np.ndarray]  # uint8 images (N, C, H, W), and their classes


def to_float(images: Tensor) -> Tensor:
    """Bytes to values from -1 to 1. All image data uses this scale, so models move between sets."""
    return images.float().mul_(2 / 255).sub_(1)


@dataclass(frozen=True)
class ShiftAndFlip:
    """Moves each image by up to `pixels`, and mirrors half of them."""

    pixels: int

    def __call__(self, images: Tensor) -> Tensor:
        count, _, height, width = images.shape
        device, padded = images.device, F.pad(images, [self.pixels] * 4)
        top, left = torch.randint(2 * self.pixels + 1, (2, count), device=device)
        windows = padded.unfold(2, height, 1).unfold(3, width, 1)
        moved = windows[torch.arange(count, device=device), :, top, left]
        mirror = torch.rand(count, 1, 1, 1, device=device) < 0.5
        return torch.where(mirror, moved.flip(3), moved)


def on_device(
    pool: Labelled,
    parts: tuple[np.ndarray, np.ndarray],
    test: Labelled,
    classes: Sequence[str],
    augment: ShiftAndFlip | None,
    balanced: bool,
) -> Data:
    """`parts` holds the positions of the training and the validation samples in `pool`."""

    def tensors(source: Labelled, rows: np.ndarray | slice) -> tuple[Tensor, Tensor]:
        return torch.tensor(source[0][rows]), torch.tensor(source[1][rows], dtype=torch.int64)

    train, val = parts
    weights = splitting.class_weights(pool[1], train) if balanced else None
    splits = {
        "train": TensorSplit(
            *tensors(pool, train), augment=augment, convert=to_float, weights=weights
        ),
        "val": TensorSplit(*tensors(pool, val), convert=to_float),
        "test": TensorSplit(*tensors(test, slice(None)), convert=to_float),
    }
    if not len(val):  # data.val_fraction=0
        del splits["val"]
    info = {
        "input_shape": list(test[0].shape[1:]),
        "classes": list(classes),
        "num_classes": len(classes),
    }
    return Data(splits, info, splitting.fingerprint(*pool, *test))
