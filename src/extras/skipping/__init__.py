"""`trainer.skip_nonfinite`: passes over a step whose loss or gradient is not finite."""

from typing import TYPE_CHECKING

from .. import Extra

if TYPE_CHECKING:
    from ...engine.step import TrainStep


class Main(Extra):
    def step(self) -> "type[TrainStep]":
        from .step import SkippingStep

        return SkippingStep
