import math
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

GRID = 8  # larger images are averaged down to this, so the linear layer stays small


class CNN(nn.Module):
    """Two convolutions and two linear layers. `outputs` replaces the number of classes."""

    def __init__(
        self,
        input_shape: list[int],
        num_classes: PositiveInt,
        width: PositiveInt = 32,
        hidden: PositiveInt = 128,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.25,
        outputs: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        channels, *sides = input_shape
        sides = [math.ceil(side / 4) for side in sides]
        strides = [math.ceil(side / GRID) for side in sides]
        cells = [math.ceil(side / stride) for side, stride in zip(sides, strides, strict=True)]
        average = nn.AvgPool2d((strides[0], strides[1]), ceil_mode=True)
        self.body = nn.Sequential(
            *_block(channels, width),
            *_block(width, 2 * width),
            average if max(strides) > 1 else nn.Identity(),
            nn.Flatten(),
            nn.Linear(2 * width * cells[0] * cells[1], hidden),
            nn.ReLU(),
            nn.Dropout(dropout),
        )
        self.head = nn.Linear(hidden, outputs or num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.body(images))


def _block(inputs: int, outputs: int) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
    # Pooling first gives the same values as ReLU first, with a quarter of the work.
    return [convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()]
