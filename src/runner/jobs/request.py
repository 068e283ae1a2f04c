"""What a launcher asks of the ranks."""

from dataclasses import dataclass

from ..config import Config


@dataclass(frozen=True)
class Request:
    """Plain data: no model or dataset ever travels to a rank."""

    kind: str  # "train", "eval" or "check"
    config: Config
    command: str = ""  # as the user gave it
    resume_command: str = "resume={}"  # the run's folder goes between the braces
    restarted: bool = False  # by SLURM or torchrun
