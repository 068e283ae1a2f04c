"""What `Task.score` may return besides numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor


@dataclass(frozen=True)
class Image:
    """A picture of shape (channels, height, width), with values from 0 to 1."""

    pixels: Tensor

    def as_rgb(self) -> np.ndarray:
        scaled = self.pixels.detach().float().clamp(0, 1).mul(255).round().byte()
        return scaled.expand(3, -1, -1).permute(1, 2, 0).contiguous().cpu().numpy()


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Table:
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


Media = Image | Text | Table
