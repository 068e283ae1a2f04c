"""The folder of a run that names none: a new one, unless this job was restarted."""

import hashlib
import json
import os
import sys
import uuid
from datetime import datetime
from itertools import count
from pathlib import Path

from . import rank_info

RUNS = Path("runs")
_calls = count()


def new_folder(suffix: str = "") -> Path:
    name = f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid.uuid4().hex[:4]}{suffix}"
    return RUNS.absolute() / name


def folder_for_training() -> Path:
    """A requeue by SLURM and a restart by torchrun find their folder by the end of its name."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")  # LOGS/attempt_N/RANK/error.json
    if "SLURM_JOB_ID" in os.environ:
        job = label = f"job{os.environ['SLURM_JOB_ID']}"
        restarted = rank_info.restarted()  # job ids come round again: a first start must not look
    elif "attempt_" in error_file:
        job, label, restarted = error_file.rpartition("attempt_")[0], "torchrun", True
    else:
        return new_folder()
    # One job may hold several commands, and one script several calls of `fit`.
    identity = json.dumps([job, sys.argv, next(_calls)])
    suffix = f"_{label}-{hashlib.sha256(identity.encode()).hexdigest()[:6]}"
    earlier = sorted(RUNS.absolute().glob(f"*{suffix}")) if restarted else []
    return earlier[-1] if earlier else new_folder(suffix)
