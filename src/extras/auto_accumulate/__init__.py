"""`trainer.accumulate=auto`: a step that runs out of memory is done again in more pieces."""

from typing import TYPE_CHECKING

from ...runner.config import shown
from ...utils.errors import Refused
from .. import Extra

if TYPE_CHECKING:
    from ...engine.config import TrainerConfig
    from ...engine.data import Data, Plan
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

    def check_data(self, data: "Data") -> None:
        from ...engine.data import further_training_splits
        from ...loading.streams import StreamSplit

        trained = [data.splits["train"], *further_training_splits(data).values()]
        if any(isinstance(split, StreamSplit) for split in trained):
            raise Refused(
                "trainer.accumulate=auto may have to read a batch again, and a stream cannot go "
                "back. Set it to a number."
            )

    def strategy(self, trainer: "TrainerConfig", plan: "Plan") -> "DDP":
        from .strategy import SummingAfterwards

        further = self.config["data"].get("batch_sizes") or {}
        return SummingAfterwards(trainer, plan, min([plan.batch_size, *further.values()]))

    def step(self) -> "type[TrainStep]":
        from .step import RepeatingStep

        return RepeatingStep
