"""`trainer.strategy=fsdp`: each rank keeps a shard of the weights and the optimizer's state."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ...runner.config import shown
from ...utils.errors import Refused
from ...utils.run_folder import RunFolder
from .. import Extra

if TYPE_CHECKING:
    from ...engine.checkpoints import Store
    from ...engine.config import TrainerConfig
    from ...engine.data import Data, Plan
    from ...engine.ddp import DDP


INCOMPATIBLE = {  # by key: the value that it must have, and why
    "slices": (None, "the order of FSDP's sums depends on the number of ranks"),
    "sync_batchnorm": (False, "NCCL may deadlock if both communicate at once"),
}


class Main(Extra):
    def __init__(self, config: dict[str, Any]) -> None:
        super().__init__(config)
        self.is_on = config["trainer"]["strategy"] == "fsdp"  # shard_ranks alone has no effect

    def ranks_in_a_copy(self, ranks: int) -> int:
        """How many ranks share one copy of the model. With 1, there is nothing to shard."""
        is_evaluation = "ckpt" in self.config  # the run's own number may not fit these ranks
        wish = None if is_evaluation else self.config["trainer"]["shard_ranks"]
        return min(wish or ranks, ranks) if self.is_on else 1

    def check(self, ranks: int) -> None:
        if not self.is_on:
            return
        trainer, sharing = self.config["trainer"], self.ranks_in_a_copy(ranks)
        for key, (harmless, reason) in INCOMPATIBLE.items():
            if trainer.get(key, harmless) != harmless:
                raise Refused(
                    f"trainer.strategy=fsdp cannot be combined with trainer.{key}: {reason}. "
                    f"Set trainer.{key}={shown(harmless)}, or trainer.strategy=ddp."
                )
        if ranks % sharing:
            raise Refused(
                f"{ranks} ranks cannot be divided into copies of trainer.shard_ranks={sharing}. "
                f"Choose a divisor of {ranks}, or null."
            )

    def rehearse(self, data: "Data") -> bool:
        from .strategy import check_without_weights

        if self.is_on:
            check_without_weights(self.config, data)
        return self.is_on

    def strategy(self, trainer: "TrainerConfig", plan: "Plan") -> "DDP | None":
        from .strategy import FSDP

        sharing = self.ranks_in_a_copy(plan.world_size)
        return FSDP(trainer, plan, sharing) if sharing > 1 else None

    def store(self, data: "Data", saved: Mapping[str, Any] | None) -> "Store":
        from .saving import write

        return partial(write, RunFolder(self.config["run_dir"]).checkpoints)
