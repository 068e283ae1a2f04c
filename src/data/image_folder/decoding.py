"""Decodes image files of any mode and size."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from ...loading.images import to_float
from ...utils.errors import RunFailed

UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class ImageFiles(Dataset):
    def __init__(
        self,
        root: Path,
        paths: Sequence[str],
        labels: np.ndarray,
        shape: Sequence[int],
        augment: bool,
        ranges: Mapping[str, Sequence[float]],
    ) -> None:
        # One array, not a list: forked workers would each end up with a copy of a list.
        self.root, self.paths, self.labels = root, np.array(paths), labels
        self.mode, self.size = "L" if shape[0] == 1 else "RGB", (shape[2], shape[1])
        self.augment, self.ranges = augment, ranges

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.root / self.paths[index]
        try:
            image = _open(path, self.mode, self.size, self.ranges)
        except UNREADABLE as error:
            raise RunFailed(f"{path} cannot be read as an image: {error}") from error
        # The largest part with the wanted proportions: in the middle, or smaller and anywhere.
        zoom, across, down, mirror = torch.rand(4).tolist() if self.augment else (0, 0.5, 0.5, 1)
        scale = min(image.width / self.size[0], image.height / self.size[1]) * (1 - 0.25 * zoom)
        width = min(self.size[0] * scale, image.width)
        height = min(self.size[1] * scale, image.height)
        left, top = (image.width - width) * across, (image.height - height) * down
        box = left, top, min(left + width, image.width), min(top + height, image.height)
        image = image.resize(self.size, Image.Resampling.BILINEAR, box)
        image = ImageOps.mirror(image) if mirror < 0.5 else image
        pixels = torch.from_numpy(np.atleast_3d(np.array(image))).permute(2, 0, 1)
        return to_float(pixels), int(self.labels[index])

    def thumbnail(self, index: int) -> np.ndarray | None:
        try:
            image = _open(self.root / self.paths[index], "L", (8, 8), self.ranges)
        except UNREADABLE:
            return None
        return np.asarray(image.resize((8, 8), Image.Resampling.BOX))


def _open(
    path: Path, mode: str, size: tuple[int, int], ranges: Mapping[str, Sequence[float]]
) -> Image.Image:
    with Image.open(path) as file:
        # A large JPEG decodes much faster at a part of its size.
        file.draft(None, (2 * max(size),) * 2)
        image = ImageOps.exif_transpose(file)
    if depth := _depth(image):  # `convert` would clip these to black or white
        black, white = ranges[depth]
        shades = (np.nan_to_num(np.asarray(image, float), nan=black) - black) / (white - black)
        image = Image.fromarray((shades.clip(0, 255 / 256) * 256).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def _depth(image: Image.Image) -> str:
    return {"I": "integer", "F": "float"}.get(image.mode[0], "")


def inspect(file: BinaryIO) -> tuple[str, float, float]:
    """Decodes an image. If it has more than 8 bits, returns their kind and its range of values."""
    with Image.open(file) as image:
        is_deep_colour = bool(re.search(r"RGBA?;16[BLN]", str(image.tile)))
        image.draft(None, (2, 2))
        upright = ImageOps.exif_transpose(image)
    depth = "colour" if is_deep_colour else _depth(upright)
    if not depth:
        upright.convert("L")
        return "", 0, 0
    values = np.asarray(upright.convert("RGB") if is_deep_colour else upright)
    values = values[np.isfinite(values)]
    return (depth, float(values.min()), float(values.max())) if values.size else (depth, 0, 0)
