"""What `--check` trains: a small regression, by the engine and by a plain loop in one process."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...engine import loop
from ...engine.checkpoints import Checkpoints
from ...engine.data import Data
from ...engine.stopping import StopSync
from ...engine.task import Task
from ...loading.tensors import TensorSplit
from ...runner import build, sections
from ...runner.config import Config, schema
from ...runner.training_data import for_training
from ...utils import distributed, seeding, signals
from ...utils.logging.console import muted
from ...utils.logging.logger import Loggers
from ...utils.metrics import Mean
from ...utils.run_folder import RunFolder

STEPS = 16  # a CUDA graph beside DDP is recorded after 11
BALLAST_MIB = 32  # so that a save takes long enough to be timed
SGD = {"lr": 0.05, "momentum": 0.9}
FIXED: Config = {
    "seed": 0,
    "init_from": None,
    "callbacks": {},
    "model": {"_target_": "${pkg:extras.check.probe.network}"},
    "task": {"_target_": "${pkg:extras.check.probe.Regression}"},
    "optimizer": {"_target_": "torch.optim.SGD", **SGD},
    "schedule": {"_target_": "${pkg:engine.schedules.Schedule}"},
    "checkpoint": {
        "keep": 1,
        "monitor": "val/loss",
        "mode": "min",
        "every": None,
        "keep_every": None,
        "interval": "1h",
    },
}
TRAINER = {
    **dict.fromkeys(["compile", "sync_batchnorm", "find_unused_parameters", "overfit"], False),
    **dict.fromkeys(["clip_norm", "eval_samples"]),
    **{"precision": "fp32", "accumulate": 1, "val_every": STEPS // 2},
}


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))


class Regression(Task):
    """Only some targets count, so the ranks' counts differ, as they do with tokens."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.ballast = nn.Parameter(torch.ones(BALLAST_MIB * 2**18), requires_grad=False)

    def loss(self, batch: tuple[Tensor, ...]) -> Mean:
        inputs, targets, counts = batch
        return Mean(((self.model(inputs) - targets).square() * counts).sum(), counts.sum())


@dataclass(frozen=True)
class Result:
    weights: Tensor  # all in one row
    val_loss: float
    replays_graph: bool = False


class Probe:
    """Every rank calls each method."""

    def __init__(self, config: Config, device: torch.device) -> None:
        batch_size = 8 * distributed.world_size() + 1  # it does not divide among the ranks
        data = {
            "batch_size": batch_size,
            "eval_batch_size": 16,
            "num_workers": 0,
            "skip_unreadable": 0,
        }
        self.config = config | FIXED | {"data": data, "trainer": config["trainer"] | TRAINER}
        self.device = device
        draws = seeding.generator("check")
        inputs = torch.tensor(draws.randn(STEPS * batch_size + 101, 16), dtype=torch.float32)
        self.columns = inputs, inputs[:, :4].sin(), (inputs[:, 4:8] > 0).float()
        self.parts = {"train": slice(101, None), "val": slice(101)}

    def train(
        self, folder: Path, steps: int = STEPS, saved: Any = None, cuda_graph: bool = False
    ) -> Result:
        """By the engine, on all ranks."""
        trainer = self.config["trainer"] | {"max_steps": steps, "cuda_graph": cuda_graph}
        config = self.config | {"trainer": trainer}
        splits = {
            k: TensorSplit(*(c[rows] for c in self.columns)) for k, rows in self.parts.items()
        }
        distributed.on_rank_zero("making a folder", lambda: folder.mkdir(exist_ok=True))
        with muted():
            built = build.components(config, for_training(config, Data(splits)), self.device, saved)
            state, timeout = built.state, built.trainer.timeout
            loop.train(
                built.trainer,
                splits["train"].train_batches(built.plan, state.step),
                built.train_step,
                built.callbacks,
                built.validator,
                state,
                StopSync(state.step, deadline=float("inf"), save_interval=float("inf")),
                Checkpoints(schema.checkpoint(config), RunFolder(folder), {}, timeout),
                Loggers(),
            )
        signals.raise_if_stopped()
        graph, loss = getattr(built.train_step, "graph", None), state.validations[steps]["val/loss"]
        return Result(_in_one_row(built.task.model), loss, graph is not None)

    def train_alone(self) -> Result:
        """By a plain loop on the whole batches, with no other rank."""
        task = sections.task(self.config, {}, self.device)
        optimizer = torch.optim.SGD(task.model.parameters(), **SGD)  # type: ignore[arg-type]
        train, val = (
            [c[rows].to(self.device) for c in self.columns] for rows in self.parts.values()
        )

        def mean(batch: list[Tensor]) -> Tensor:
            loss: Any = task.loss(batch)
            return loss.total / loss.count

        order = sections.plan(self.config, self.device).train_indices(len(train[0]), 0)
        for indices in islice(order, STEPS):
            optimizer.zero_grad()
            mean([column[indices] for column in train]).backward()
            optimizer.step()
        return Result(_in_one_row(task.model), mean(val).item())


def _in_one_row(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
