"""`trainer.slices`: the same bits on any number of ranks."""

from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...runner.config import shown
from ...utils.errors import Refused
from .. import Extra

if TYPE_CHECKING:
    from ...engine.config import TrainerConfig
    from ...engine.data import Data, Plan
    from ...engine.ddp import DDP
    from ...engine.step import TrainStep


INCOMPATIBLE = {  # by key: the value that it must have, and why
    "accumulate": (1, "a rank takes its slices one after another, so more slices save memory too"),
    "sync_batchnorm": (False, "that needs all slices at once"),
    "compile": (False, "the compiled kernels depend on which slices a rank has seen"),
}


class Main(Extra):
    # NumPy and its like count their threads when they are imported, and that changes last bits.
    variables = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")

    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.slices = self.most_ranks = config["trainer"]["slices"]

    def check(self, ranks: int) -> None:
        trainer, batch_size = self.config["trainer"], self.config["data"]["batch_size"]
        for key, (harmless, reason) in INCOMPATIBLE.items():
            if trainer.get(key, harmless) != harmless:
                raise Refused(
                    f"trainer.slices cannot be combined with trainer.{key}: {reason}. "
                    f"Set trainer.{key}={shown(harmless)}."
                )
        if self.slices > batch_size:
            raise Refused(
                f"trainer.slices={self.slices}, but a batch has only {batch_size} samples. "
                "Lower it, or raise data.batch_size."
            )
        if ranks > self.slices:
            raise Refused(
                f"This run has {ranks} ranks, but trainer.slices={self.slices}, and every rank "
                f"needs a slice. Use at most {self.slices} ranks, or start a new run with more."
            )

    def check_data(self, data: "Data") -> None:
        from ...engine.data import is_sharded

        if any(map(is_sharded, data.splits.values())):
            raise Refused(
                "A stream that shards itself gives other batches on another number of ranks. For "
                "trainer.slices, let every reader get all samples, and set data.sharded=false."
            )

    def torch_settings(self) -> AbstractContextManager:
        from .strategy import same_kernels

        return same_kernels(self.config["trainer"]["deterministic"])

    def strategy(self, trainer: "TrainerConfig", plan: "Plan") -> "DDP":
        from .strategy import Slices

        return Slices(trainer, replace(plan, pieces=self.slices))

    def step(self) -> "type[TrainStep]":
        from .strategy import SlicedStep

        return SlicedStep
