"""Decodes image files of any mode and size, and names the ones that cannot be read."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import Dataset

from ...utils import files
from ...utils.errors import Refused, RunFailed, first_few
from ...utils.project import cache_folder
from ..loaders import peeking
from ..loaders.images import to_float

_UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


class ImageFiles(Dataset):
    def __init__(
        self,
        root: Path,
        paths: Sequence[str],
        labels: np.ndarray,
        shape: Sequence[int],
        augment: bool,
    ) -> None:
        # One array, not a list: forked workers would each end up with a copy of a list.
        self.root, self.paths, self.labels = root, np.array(paths), labels
        self.mode, self.size = "L" if shape[0] == 1 else "RGB", (shape[2], shape[1])
        self.augment = augment

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path = self.root / self.paths[index]
        try:
            image = _open(path, self.mode, self.size)
        except _UNREADABLE as error:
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


def _open(path: Path, mode: str, size: tuple[int, int]) -> Image.Image:
    with Image.open(path) as file:
        # A large JPEG decodes much faster at a part of its size.
        file.draft(None, (2 * max(size),) * 2)
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert(mode)


def check_readable(root: Path, paths: Sequence[str]) -> str:
    """Decodes every image once, the first time that it sees a folder. Returns a fingerprint."""
    try:
        sizes = [(root / path).stat().st_size for path in paths]
    except OSError as error:
        raise Refused(
            f"{error.filename} cannot be read: {error.strerror}. Replace or delete it."
        ) from None
    fingerprint = hashlib.sha256(ascii([paths, sizes]).encode()).hexdigest()[:16]
    cache = cache_folder("checked_images")

    def problem(path: str) -> str | None:
        try:
            _open(root / path, "L", (1, 1))
        except _UNREADABLE:
            return str(root / path)
        return None

    if not (cache / fingerprint).exists():
        with files.one_at_a_time(cache), ThreadPoolExecutor() as pool:
            unchecked = () if (cache / fingerprint).exists() else paths
            bad = [path for path in pool.map(problem, unchecked) if path]
            if len(bad) > peeking.allowed_unreadable():
                raise Refused(
                    f"These images cannot be read. Replace or delete them, or set "
                    f"data.skip_unreadable={len(bad)}:{first_few(bad)}"
                )
            if not bad:
                (cache / fingerprint).touch()
    return fingerprint
