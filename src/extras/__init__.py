"""Features that few need. Each is one folder here, which you may delete: see README.md.

The core never imports an extra. It asks this table which ones a config needs, and only those are
loaded. Nothing in this file imports torch, since the config is checked before that.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field

from ..utils.errors import Refused
from ..utils.rules import Count, Fixed, Index
from ..utils.trees import flatten

if TYPE_CHECKING:
    from ..engine.checkpoints import Store
    from ..engine.config import TrainerConfig
    from ..engine.data import Data, Plan
    from ..engine.ddp import DDP
    from ..engine.step import TrainStep

HERE = Path(__file__).parent


class Key(NamedTuple):
    extra: str
    off: Any  # the value with which the core does without that extra
    type: Any


# Their defaults are in each extra's conf/keys.yaml. The extras act in this order.
KEYS = {
    "checkpoint.save_frozen": Key("frozen_weights", True, bool),
    "trainer.profile": Key("profiling", False, bool),
    "trainer.strategy": Key("fsdp", "ddp", Literal["ddp", "fsdp"]),
    "trainer.shard_ranks": Key("fsdp", None, Count | None),
    "trainer.slices": Key("slices", None, Fixed[Count | None]),  # type: ignore[misc]
    "trainer.cuda_graph": Key("cuda_graph", False, bool | Literal["auto"]),
    "trainer.skip_nonfinite": Key("skipping", 0, Index),
    "trainer.recompute": Key("recompute", False, bool),
    "launcher.parallel": Key("sweeps", 1, Count | Literal["auto"]),
    "halving.first_step": Key("sweeps", None, Count | None),
    "halving.factor": Key("sweeps", 3, Annotated[int, Field(ge=2)]),
}
# By a key of the core, with the value that asks for the extra.
VALUES = {("trainer.accumulate", "auto"): Key("auto_accumulate", 1, None)}
# By flag. Such an extra has a module `command`, whose `run` takes the place of training.
COMMANDS = {("--check",): "check", ("--multirun", "-m"): "sweeps"}
# By a group's option. These are files in the extra's own conf/.
OPTIONS = {
    "debug=profile": "profiling",
    "logger=tensorboard": "tensorboard",
    "optimizer=muon": "muon",
    "sweep=halving": "sweeps",
    "sweep=optuna": "sweeps",
}


class Extra:
    """An extra that a key turns on subclasses this as `Main`, and overrides what it needs."""

    variables: ClassVar[Mapping[str, str]] = {}  # for the ranks' environment
    most_ranks: int | None = None  # that `trainer.gpus=auto` may choose

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = config

    def check(self, ranks: int) -> None:
        """Refuses what it cannot train, before any rank starts."""

    def check_data(self, data: "Data") -> None:
        """The same, once the data is built."""

    def rehearse(self, data: "Data") -> bool:
        """Before a job is queued. True if it has tried the set-up, so no model need be built."""
        return False

    def torch_settings(self) -> AbstractContextManager:
        """Goes around the job, on every rank."""
        return nullcontext()

    def strategy(self, trainer: "TrainerConfig", plan: "Plan") -> "DDP | None":
        """How the ranks sum a gradient, in place of DDP."""
        return None

    def store(self, data: "Data", saved: Mapping[str, Any] | None) -> "Store | None":
        """How the weights are stored. Every rank calls this, before the task is built."""
        return None

    def step(self) -> "type[TrainStep] | None":
        """A subclass of the step. It finds the run's config in `self.config`."""
        return None


def present() -> list[str]:
    return sorted(path.parent.name for path in HERE.glob("*/__init__.py"))


def require(name: str, asked_for: str) -> None:
    if name not in present():
        raise Refused(
            f"{asked_for} needs the extra `{name}`, which this project does not have. "
            f"src/extras/README.md says how to add it."
        )


def require_for(setting: str) -> None:
    """`setting` is a key, or a group with its option."""
    if name := KEYS[setting].extra if setting in KEYS else OPTIONS.get(setting):
        require(name, setting)


def load(name: str, asked_for: str, module: str = "") -> ModuleType:
    require(name, asked_for)
    return import_module(f".{name}.{module}".rstrip("."), __name__)


def for_changed_data() -> Any:
    """What judges data that differs from a run's record, if this project has it."""
    return load("changed_data", "", "comparing") if "changed_data" in present() else None


def in_use(config: dict[str, Any]) -> list[Extra]:
    flat = flatten(config)
    asking = {each.extra: key for key, each in KEYS.items() if flat.get(key, each.off) != each.off}
    asking |= {each.extra: f"{k}={v}" for (k, v), each in VALUES.items() if flat.get(k) == v}
    return [load(name, key).Main(config) for name, key in asking.items()]


def variables(config: dict[str, Any]) -> dict[str, str]:
    return {name: value for extra in in_use(config) for name, value in extra.variables.items()}
