"""DDP that adds up the gradients only once every rank has got through its passes."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from ...engine.config import TrainerConfig
from ...engine.data import Batch, Plan
from ...engine.ddp import DDP, DDPLoss, MakeTask
from ...engine.loss_module import ParallelLoss
from ...engine.phases import TrainedPhase
from ...engine.task import Task
from ...utils.errors import Refused
from ...utils.logging.console import say
from ...utils.metrics import Metrics
from . import roll_call


class SummingAfterwards(DDP):
    def __init__(self, trainer: TrainerConfig, plan: Plan, smallest_batch: int) -> None:
        super().__init__(trainer, plan)
        self.most_pieces = max(1, smallest_batch // plan.world_size)  # each needs every set

    def build_task(self, make: MakeTask, saved: Mapping[str, Any] | None) -> Task:
        if saved and saved.get("pieces", 1) > self.plan.world_size:
            # On another number of ranks, a piece is no larger than it was.
            self.cut_in(math.ceil(saved["pieces"] / self.plan.world_size))
        return super().build_task(make, saved)

    def cut_in(self, pieces: int) -> None:
        """On each rank."""
        self.plan = replace(self.plan, accumulate=min(pieces, self.most_pieces))
        self.to_allow_gather = "trainer.accumulate=1"

    def set_up(self, task: Task) -> None:
        syncs_norms = any(isinstance(module, nn.SyncBatchNorm) for module in task.modules())
        if syncs_norms and self.plan.world_size > 1:
            raise Refused("This model has SyncBatchNorm. Set trainer.accumulate to a number.")
        if self.plan.accumulate > 1:
            say(f"Each rank cuts its batch in {self.plan.accumulate} pieces, as it had to before")
        super().set_up(task)

    def wrap(self, phase: TrainedPhase) -> ParallelLoss:
        usual = super().wrap(phase)
        assert isinstance(usual, DDPLoss)
        return _Loss(usual)

    def state_dict(self) -> dict[str, Any]:
        return {"pieces": self.plan.all_pieces()}


class _Loss(ParallelLoss):
    """DDP's all-reduce would begin during the last backward pass, which may never end."""

    def __init__(self, usual: DDPLoss) -> None:
        self.usual, self.ddp = usual, usual.ddp

    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        self.usual.module.counter.grad = None
        self.usual.uses_counter |= len(batches) > 1
        return iter(batches)

    def __call__(self, batch: Batch) -> tuple[Tensor, Metrics]:
        with self.ddp.no_sync() if self.ddp else nullcontext():
            return self.usual(batch)

    def finish_gradients(self) -> None:
        roll_call.for_the_last_time()
        if self.ddp:
            reached = [weight for weight in self.usual.dense if weight.grad is not None]
            self.ddp(None, only_zeros_for=reached)[0].backward()
        self.usual.finish_gradients()

    def keep_to_own_weights(self) -> None:
        self.usual.keep_to_own_weights()
        self.backward_inputs = self.usual.backward_inputs
