"""A run's folder, where its name depends on the time. A restarted job must find it again."""

import glob
import hashlib
import json
import os
import re
import sys
import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...kept_code import is_restarted
from ...utils import files

RUNS = Path("runs")
_ANY = "<any>"
_calls, _configs = count(), count()


def new_folder(suffix: str = "") -> Path:
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:4]}{suffix}"
    return RUNS.absolute() / name


def folder_for_training(kind: str = "") -> Path:
    """A requeue by SLURM and a restart by torchrun find their folder by the end of its name."""
    if (job := _this_job()) is None:
        return new_folder(kind)
    suffix = f"{kind}_{job.label}-{job.digest(next(_calls))}"
    earlier = sorted(RUNS.absolute().glob(f"*{suffix}")) if job.may_be_restarted else []
    return earlier[-1] if earlier else new_folder(suffix)


def recall_first_start(node: DictConfig, *, of_many_runs: bool = False) -> dict[str, Any] | None:
    """Gives each ${now:...} of a restarted job its first value, and looks for the job's folder.

    Returns the job's `id`, those values as `now`, and the `folder` if it has found one.
    With `of_many_runs`, `run_dir` names a folder with a run in each folder inside.
    """
    if (job := _this_job()) is None:
        return None
    identity, found = job.digest(next(_configs)), None
    with suppress(OmegaConfBaseException):  # the checks will say what is wrong
        node.get("run_dir") if of_many_runs else OmegaConf.to_container(node, resolve=True)
    times = OmegaConf.get_cache(node)["now"]  # what the resolver has given, by its arguments
    # Under an elastic torchrun, the node that named the folder may be gone.
    if job.may_be_restarted and (times or job.label == "torchrun"):
        for path in _possible_records(node, times, of_many_runs):
            stored = files.read_json(path).get("job", {})
            if identity in stored.get("ids", ()):
                times.update({(pattern,): text for pattern, text in stored["now"].items()})
                found = None if of_many_runs else str(path.parent)
                break
    return {"id": identity, "now": {key[0]: text for key, text in times.items()}, "folder": found}


def _possible_records(node: DictConfig, times: dict[Any, str], of_many_runs: bool) -> list[Path]:
    """The run.json of each folder that `run_dir` could have meant at any time, the newest first."""
    present, folder = dict(times), RUNS / _ANY
    times.update({key: re.sub(r"[^/]+", _ANY, text) for key, text in present.items()})
    with suppress(OmegaConfBaseException):
        folder = Path(str(node.get("run_dir") or folder)).expanduser()
    times.update(present)
    pattern = glob.escape(str(folder.absolute() / (_ANY if of_many_runs else "") / "run.json"))
    paths = Path("/").glob(re.sub(f"({_ANY})+", "*", pattern).lstrip("/"))
    return sorted(paths, key=lambda path: path.stat().st_mtime, reverse=True)


@dataclass(frozen=True)
class _Job:
    name: str
    label: str
    may_be_restarted: bool

    def digest(self, call: int) -> str:
        """One job may hold several commands, and one script several calls of `fit`."""
        return hashlib.sha256(json.dumps([self.name, sys.argv, call]).encode()).hexdigest()[:6]


def _this_job() -> _Job | None:
    if "SLURM_JOB_ID" in os.environ:
        name = f"job{os.environ['SLURM_JOB_ID']}"
        return _Job(name, name, is_restarted())  # ids come round again, so not always
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")  # LOGS/attempt_N/RANK/error.json
    if "attempt_" in error_file:
        return _Job(error_file.rpartition("attempt_")[0], "torchrun", True)
    return None
