import torch
from pydantic import PositiveInt
from torch import Tensor, nn


class DeepCNN(nn.Module):
    """Stages of two convolutions, with pooling between them and a global average at the end."""

    def __init__(
        self,
        input_shape: list[int],
        num_classes: PositiveInt,
        widths: list[PositiveInt],
        average_flips: bool = False,
    ) -> None:
        super().__init__()
        self.average_flips = average_flips
        layers: list[nn.Module] = []
        channels = input_shape[0]
        for width in widths:
            if layers:
                layers.append(nn.MaxPool2d(2))
            for _ in range(2):
                convolution = nn.Conv2d(channels, width, 3, padding=1, bias=False)
                layers += [convolution, nn.BatchNorm2d(width), nn.GELU()]
                channels = width
        self.body = nn.Sequential(*layers)
        self.head = nn.Linear(channels, num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        features = self.body(images).mean((2, 3))
        if self.average_flips and not self.training:
            features = (features + self.body(images.flip(3)).mean((2, 3))) / 2
        return self.head(features)
