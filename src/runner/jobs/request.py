"""What a launcher asks of the ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ..config import Config
from .existing_run import ExistingRun


@dataclass(frozen=True)
class Request:
    """Plain data: no model or dataset ever travels to a rank."""

    kind: str  # "train", "eval", or an extra's own
    config: Config
    runs: str  # the path of its `Job` class, inside the package
    command: str = ""  # as the user gave it
    resume_command: str = "resume={}"  # the run's folder goes between the braces
    restarted: bool = False  # by SLURM or torchrun
    existing: ExistingRun | None = None  # what the launcher found in the folder, if it has looked
    job: dict[str, Any] | None = None  # under SLURM or torchrun: see `naming.recall_first_start`
    # What is kept with the project's code:
    config_dir: str | None = None
    modules: Sequence[str] = ()  # the paths of the user's own
    code_folder: str | None = None  # where it is kept, if several runs share it
    code: str | None = None  # an archive to run, in place of today's files

    @staticmethod
    def from_json(fields: dict[str, Any]) -> "Request":
        existing: Any = fields["existing"] and ExistingRun(**fields["existing"])
        return Request(**fields | {"existing": existing})
