"""The folder of a run that names none: a new one, unless this job was restarted."""

import hashlib
import json
import os
import uuid
from datetime import datetime
from itertools import count
from pathlib import Path

from ..config import Config

RUNS = Path("runs")
_calls = count()


def new_folder(suffix: str = "") -> Path:
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:4]}{suffix}"
    return RUNS.absolute() / name


def folder_for(config: Config) -> Path:
    """A requeue by SLURM and a restart by torchrun find their folder by the end of its name."""
    env = os.environ
    error_file = env.get("TORCHELASTIC_ERROR_FILE", "")  # LOGS/attempt_N/RANK/error.json
    if "SLURM_JOB_ID" in env:
        job = label = f"job{env['SLURM_JOB_ID']}"
        # Job ids come round again, so only a restart may look for an earlier folder.
        restarts = (env.get(f"{name}_RESTART_COUNT", "0") for name in ("SLURM", "TORCHELASTIC"))
        restarted = any(int(number) for number in restarts)
    elif "attempt_" in error_file:
        job, label, restarted = error_file.rpartition("attempt_")[0], "torchrun", True
    else:
        return new_folder()
    # `vars` and `logger` may hold the time of day, which a restart changes.
    settings = {key: value for key, value in config.items() if key not in ("vars", "logger")}
    identity = json.dumps([job, next(_calls), settings])
    suffix = f"_{label}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"
    earlier = sorted(RUNS.absolute().glob(f"*{suffix}")) if restarted else []
    return earlier[-1] if earlier else new_folder(suffix)
