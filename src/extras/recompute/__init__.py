"""`trainer.recompute`: activation checkpointing, for less memory and more arithmetic."""

from typing import TYPE_CHECKING

from .. import Extra

if TYPE_CHECKING:
    from ...engine.step import TrainStep


class Main(Extra):
    def step(self) -> "type[TrainStep]":
        from .step import RecomputingStep

        return RecomputingStep
