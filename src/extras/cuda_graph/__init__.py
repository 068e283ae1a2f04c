"""`trainer.cuda_graph`: replays the whole step as one CUDA graph."""

from typing import TYPE_CHECKING

from .. import Extra

if TYPE_CHECKING:
    from ...engine.step import TrainStep


class Main(Extra):
    def step(self) -> "type[TrainStep]":
        from .step import GraphedStep

        return GraphedStep
