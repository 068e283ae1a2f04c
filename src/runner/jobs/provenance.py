"""What is needed to repeat a run: the code, its commit and diff, the command and the versions."""

import json
import os
import platform
import re
import uuid
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from ... import kept_code
from ...utils import files
from ...utils.project import ROOT, git
from ...utils.run_folder import FORMAT, RunFolder
from ...utils.secrets import redact_file
from .. import config as configs
from . import code_archive, environment
from .request import Request

SNAPSHOT_RECORD = "snapshot.json"
_LIBRARIES = ("torch", "torchvision", "numpy", "hydra-core", "wandb")


def code_state() -> dict[str, Any]:
    """The commit, and a patch from it to the code that runs, new files included."""
    if archive := kept_code.in_use():
        return archive.record["git"]
    if (ROOT / SNAPSHOT_RECORD).exists():
        return json.loads((ROOT / SNAPSHOT_RECORD).read_text("utf-8"))
    if not (ROOT / ".git").exists():
        return {"commit": None, "diff": ""}
    new = git("ls-files", "-z", "--others", "--exclude-standard", "*.py", "*.yaml", "*.sh")
    patches = [git("diff", "HEAD")]
    for name in new.split("\0")[:-1]:
        if name.startswith(("src/", "conf/", "slurm/")):
            patches.append(git("diff", "--no-index", "--", "/dev/null", name))
    commit = git("rev-parse", "--verify", "--quiet", "HEAD").strip()
    by_file = re.split(r"(?m)^(?=diff --git )", "".join(patches))
    diff = "".join(redact_file(patch, patch.partition("\n")[0]) for patch in by_file)
    return {"commit": commit or None, "diff": diff}


def record_launch(
    folder: RunFolder, request: Request, step: int, ranks: str, job_ids: list[str]
) -> str:
    """Adds this launch to run.json, and returns the run's id."""
    # Under `wandb agent`, the sweep has chosen the id.
    chosen = os.environ.get("WANDB_SWEEP_ID") and os.environ.get("WANDB_RUN_ID")
    record: dict[str, Any] = {
        "format": FORMAT,
        "id": chosen or uuid.uuid4().hex[:12],
        "launches": [],
    }
    record |= folder.read_record()
    if branch_point := request.config["resume"]:
        record.setdefault("branched_from", branch_point)
    if request.job:
        ids = sorted({*record.get("job", {}).get("ids", ()), *job_ids})
        record["job"] = {"ids": ids, "now": request.job["now"]}
    code, stem = code_state(), f"launch-{len(record['launches']) + 1}"
    configs.write(folder.path / f"{stem}.yaml", request.config)
    diff = f"{stem}.diff" if code["diff"] else None
    if diff:
        files.write_text(folder.path / diff, code["diff"])
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": redact_file(request.command, "command.sh"),
        "host": platform.node(),
        "ranks": ranks,
        **_what_decides_the_last_bits(),
        "config": f"{stem}.yaml",
        "commit": code["commit"],
        "diff": diff,
        "code": os.path.relpath(code_archive.keep(folder, request, code), folder.path),
        "versions": {"python": platform.python_version(), **versions},
        "requirements": environment.requirements(),
    }
    record["launches"].append(launch)
    files.write_text(folder.record, files.to_json(record, indent=2))
    return record["id"]


def _what_decides_the_last_bits() -> dict[str, Any]:
    import torch

    processor = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    system = f"{platform.system()} {platform.release()} {' '.join(platform.libc_ver())}".strip()
    builds = {"torch_build": str(torch.__version__), "system": system}
    return {"threads": torch.get_num_threads(), "processor": processor, **builds}
