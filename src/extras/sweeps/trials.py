"""A sweep's trials, and the options that it has as a whole."""

from dataclasses import dataclass
from typing import Any, Literal

from ...runner.config import Config, shown
from ...runner.jobs.request import Request
from ...utils.run_folder import RunFolder

REPEATS = ("seed", "data.fold")  # trials that differ only in these are one setting


@dataclass(frozen=True)
class Options:
    parallel: int | Literal["auto"]
    first_step: int | None
    factor: int

    @staticmethod
    def take_from(config: Config) -> "Options":
        """Removes them, so that a trial's config is the same however its sweep is run."""
        halving = {"first_step": None, "factor": 3} | config.pop("halving", {})
        return Options(config["launcher"].pop("parallel", 1), **halving)


@dataclass
class Trial:
    request: Request
    values: dict[str, Any]  # those that set it apart
    is_done: bool  # it has trained to its end
    error: str | None = None  # of its last try in this command

    @property
    def config(self) -> Config:
        return self.request.config

    @property
    def folder(self) -> RunFolder:
        return RunFolder(self.config["run_dir"])

    @property
    def name(self) -> str:
        return self.folder.path.name


def setting_of(values: dict[str, Any]) -> str:
    own = (f"{key}={shown(value)}" for key, value in values.items() if key not in REPEATS)
    return " ".join(own) or "(all)"
