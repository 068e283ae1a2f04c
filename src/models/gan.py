import math

from pydantic import PositiveInt
from torch import Tensor, nn


class GAN(nn.Module):
    """A small convolutional generator and discriminator. Calling it turns noise into images."""

    def __init__(
        self, input_shape: list[int], noise_size: PositiveInt = 64, width: PositiveInt = 32
    ) -> None:
        super().__init__()
        channels, self.height, self.width = input_shape
        self.noise_size = noise_size
        grid = (2 * width, math.ceil(self.height / 4), math.ceil(self.width / 4))
        cells = math.prod(grid)
        self.generator = nn.Sequential(
            nn.Linear(noise_size, cells),
            nn.Unflatten(1, grid),
            nn.GroupNorm(1, 2 * width),
            nn.ReLU(),
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1),
            nn.GroupNorm(1, width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, channels, 4, stride=2, padding=1),
            nn.Tanh(),
        )
        self.discriminator = nn.Sequential(
            nn.Conv2d(channels, width, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
            nn.Linear(cells, 1),
        )

    def forward(self, noise: Tensor) -> Tensor:
        return self.generator(noise)[..., : self.height, : self.width]
