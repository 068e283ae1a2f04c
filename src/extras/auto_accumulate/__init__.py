"""`trainer.accumulate=auto`: a step that runs out of memory is done again in more pieces."""

from typing import TYPE_CHECKING

from ...runner.config import shown
from ...utils.errors import Refused
from .. import Extra

if TYPE_CHECKING:
    from ...engine.config import TrainerConfig
    from ...engine.data import Plan
    from ...engine.ddp import DDP
    from ...engine.step import TrainStep

# With the value that they must have. Else the ranks wait for one another in the middle of a pass.
INCOMPATIBLE = {"strategy": "ddp", "sync_batchnorm": False}


class Main(Extra):
    def check(self, ranks: int) -> None:
        for key, harmless in INCOMPATIBLE.items():
            if (value := self.config["trainer"].get(key, harmless)) != harmless:
                raise Refused(
                    f"With trainer.{key}={shown(value)}, a rank that runs out of memory cannot "
                    "tell the others. Set trainer.accumulate to a number."
                )

    def strategy(self, trainer: "TrainerConfig", plan: "Plan") -> "DDP":
        from .strategy import SummingAfterwards

        return SummingAfterwards(trainer, plan)

    def step(self) -> "type[TrainStep]":
        from .step import RepeatingStep

        return RepeatingStep
