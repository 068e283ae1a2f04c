from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from instep import Batch, Image, Mean, Outputs, Phase, Rows, Task

GRID = 8


class Adversarial(Task):
    """Each step updates the discriminator, then the generator, each with its own optimizer."""

    def phases(self) -> Sequence[Phase]:
        return [
            Phase(self.model.discriminator.parameters(), loss=self.judge, name="discriminator"),
            Phase(self.model.generator.parameters(), loss=self.forge, name="generator"),
        ]

    def fakes(self, real: Tensor) -> Tensor:
        return self.model(torch.randn(len(real), self.model.noise_size, device=real.device))

    def judge(self, batch: Batch) -> Mean:
        with torch.no_grad():
            fake = self.fakes(batch[0])
        verdict = self.model.discriminator
        return Mean.of(F.softplus(-verdict(batch[0])) + F.softplus(verdict(fake)))

    def forge(self, batch: Batch) -> Mean:
        return Mean.of(F.softplus(-self.model.discriminator(self.fakes(batch[0]))))

    def evaluate(self, batch: Batch) -> Outputs:
        real, fake = batch[0], self.fakes(batch[0])
        on_real, on_fake = self.model.discriminator(real), self.model.discriminator(fake)
        return {
            "loss": Mean.of(F.softplus(-on_fake)),
            "accuracy": Mean.of(torch.cat([on_real > 0, on_fake < 0])),
            "realness": Rows(on_real.sigmoid()),
            "real": Rows(F.adaptive_avg_pool2d(real, 7).flatten(1)),
            "fake": Rows(F.adaptive_avg_pool2d(fake.float(), 7).flatten(1)),
        }

    def predictions(self, rows: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {"realness": rows["realness"]}

    def score(self, rows: Mapping[str, Tensor]) -> Mapping[str, Any]:
        # A GAN's losses say little about its pictures; the moments of small copies say more.
        real, fake = rows["real"], rows["fake"]
        gap = (real.mean(0) - fake.mean(0)).norm() + (real.T.cov() - fake.T.cov()).norm()
        images = self.fakes(self.steps_done.expand(GRID * GRID)).unflatten(0, (GRID, GRID))
        grid = images.permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
        return {"moment_gap": gap, "images": Image((grid + 1) / 2)}
