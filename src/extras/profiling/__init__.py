"""`trainer.profile`: a profiler trace of some steps, and the time spent waiting for data."""

from typing import TYPE_CHECKING

from .. import Extra

if TYPE_CHECKING:
    from ...engine.step import TrainStep


class Main(Extra):
    def step(self) -> "type[TrainStep]":
        from .step import ProfiledStep

        return ProfiledStep
