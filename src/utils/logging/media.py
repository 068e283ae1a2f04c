"""What `Task.score` and `Callback.on_step` may return besides numbers."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import devices

BINS = 64


@dataclass(frozen=True)
class Image:
    """A picture of shape (channels, height, width), with values from 0 to 1, or bytes."""

    pixels: Tensor

    def __post_init__(self) -> None:
        if math.prod(self.pixels.shape[:-2]) not in (1, 3) or self.pixels.ndim > 3:
            raise ValueError(
                "Image takes one picture of shape (channels, height, width), with 1 or 3 channels, "
                f"not {tuple(self.pixels.shape)}. For a batch, use torchvision.utils.make_grid."
            )
        if self.pixels.is_floating_point() and (self.pixels - 0.5).abs().gt(1).any():
            warnings.warn("Image cuts off values outside 0 to 1. Rescale them.", stacklevel=3)

    def as_rgb(self) -> np.ndarray:
        """The picture as bytes, of shape (height, width, 3)."""
        scaled = self.pixels.detach()
        if scaled.dtype != torch.uint8 or scaled.max() <= 1:  # bytes of 0 and 1 are a mask
            scaled = scaled.float().clamp(0, 1).mul(255).round().byte()
        return scaled.expand(3, -1, -1).permute(1, 2, 0).contiguous().cpu().numpy()


@dataclass(frozen=True)
class Text:
    """Plain text, such as a generated sample."""

    text: str


@dataclass(frozen=True)
class Table:
    """A table: the names of its columns, and a sequence of cells for each row."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]


class Histogram:
    """The distribution of a tensor's finite values, as 64 `counts` between 65 `edges`.

    They are counted at once, on the tensor's device, so the tensor may change afterwards.
    """

    def __init__(self, values: Tensor) -> None:
        values = torch.as_tensor(values).detach().flatten()
        self.counts: list[int] = [0] * BINS
        # In pieces: a copy of a large tensor in float64 may not fit beside the model.
        pieces = [piece for piece in values.split(2**22) if piece.isfinite().any()]
        ends = [end.item() for piece in pieces for end in _finite(piece).aminmax()]
        low, high = min(ends, default=0.0), max(ends, default=0.0)
        if low == high:
            margin = max(abs(low), 1) / 2
            low, high = low - margin, high + margin
        edges = torch.linspace(low, high, BINS + 1, dtype=torch.float64)
        self.edges: list[float] = edges.tolist()
        for piece in pieces:
            inner = devices.fit_for(piece.device, edges[1:-1]).to(piece.device)
            # Not torch.histc, which trainer.deterministic forbids on a GPU.
            bins = torch.bucketize(_finite(piece), inner, right=True)
            counts = bins.bincount(minlength=BINS).tolist()
            self.counts = [old + new for old, new in zip(self.counts, counts, strict=True)]


def _finite(values: Tensor) -> Tensor:
    return values[values.isfinite()].to(devices.widest_float(values.device))


Media = Image | Text | Table | Histogram
