"""A run's history, as stretches of steps that each had one code, config and number of threads."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from ....runner import config as configs
from ....runner.config import Config
from ....runner.launch import placement
from ....utils.errors import Refused
from ....utils.logging.console import warn
from ..comparing.runs import Stored


@dataclass(frozen=True)
class Part:
    start: int  # steps done before it
    end: int
    archive: Path
    config: Config
    threads: int | None  # None if the run has not recorded them

    def goes_on_as(self, other: "Part") -> bool:
        alike = (self.archive, self.threads) == (other.archive, other.threads)
        return alike and not configs.differences(self.config, other.config)


def parts_of(run: Stored, last_step: int) -> list[Part]:
    parts: list[Part] = []
    end = last_step
    # From the last launch back: a resume takes over from its step, whatever was trained beyond it.
    for launch in reversed(run.launches):
        if launch["step"] >= end:
            continue
        if not (archive := run.archive(launch)):
            commit = f" It ran at the commit {launch['commit']}." if launch["commit"] else ""
            raise Refused(f"{run.name} has no code-HASH.zip, and so cannot be run again.{commit}")
        stored = configs.read(run.folder.path / launch.get("config", "config.yaml"))
        config = _to_run_here(stored, launch)
        part = Part(launch["step"], end, archive, config, launch.get("threads"))
        if parts and part.goes_on_as(parts[0]):
            part = replace(part, end=parts.pop(0).end)
        parts.insert(0, part)
        end = part.start
    if len(run.launches) > 1 and not all("config" in launch for launch in run.launches):
        warn("This run has not recorded what its resumes changed, so its last config is used.")
    return parts


def _to_run_here(config: Config, launch: dict) -> Config:
    """On this machine, without a time limit, and without telling a tracker."""
    trainer = config["trainer"]
    ranks, had_cpu = trainer["gpus"] * trainer["nodes"], "(CPU" in launch["ranks"]
    gpus = 0 if had_cpu else placement.gpu_count()
    device = "mps" if trainer["device"] == "mps" and torch.mps.is_available() else "cpu"
    here = {"gpus": min(ranks, gpus or placement.CPU_RANK_LIMIT), "nodes": 1, "max_time": None}
    return config | {
        "run_dir": None,
        "resume": None,
        "trainer": trainer | here | {"device": "auto" if gpus else device},
        "launcher": {"kind": "local", "restarts": 0},
        "logger": {"kind": "none"},
    }
