"""What is needed to repeat a run: the commit, the diff, the command line and the versions."""

import json
import platform
import subprocess
import uuid
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

from ...utils import files
from ...utils.project import ROOT
from ...utils.run_folder import FORMAT, RunFolder
from ...utils.secrets import redact
from .request import Request

SNAPSHOT_RECORD = "snapshot.json"
_LIBRARIES = ("torch", "torchvision", "numpy", "hydra-core", "wandb")


def code_state() -> dict[str, Any]:
    """The commit, and a patch from it to the code that runs, new files included."""
    if (ROOT / SNAPSHOT_RECORD).exists():
        return json.loads((ROOT / SNAPSHOT_RECORD).read_text("utf-8"))
    if not (ROOT / ".git").exists():
        return {"commit": None, "diff": ""}
    new = _git("ls-files", "-z", "--others", "--exclude-standard", "*.py", "*.yaml", "*.sh")
    patches = [_git("diff", "HEAD")]
    for name in new.split("\0")[:-1]:
        if name.startswith(("src/", "conf/", "slurm/")):
            patches.append(_git("diff", "--no-index", "--", "/dev/null", name))
    commit = _git("rev-parse", "--verify", "--quiet", "HEAD").strip()
    return {"commit": commit or None, "diff": redact("".join(patches))}


def _git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=False)
    except FileNotFoundError:  # compute nodes often have no git
        return ""
    return done.stdout.decode(errors="replace")


def record_launch(
    folder: RunFolder,
    request: Request,
    step: int,
    ranks: str,
    branch_point: str | None,
    job_ids: list[str],
) -> str:
    """Adds this launch to run.json, and returns the run's id."""
    record: dict[str, Any] = {"format": FORMAT, "id": uuid.uuid4().hex[:12], "launches": []}
    record |= folder.read_record()
    if branch_point:
        record.setdefault("branched_from", branch_point)
    if request.job:
        ids = sorted({*record.get("job", {}).get("ids", ()), *job_ids})
        record["job"] = {"ids": ids, "now": request.job["now"]}
    code = code_state()
    diff = f"launch-{len(record['launches']) + 1}.diff" if code["diff"] else None
    if diff:
        files.write_text(folder.path / diff, code["diff"])
    versions = {name: metadata.version(name) for name in _LIBRARIES}
    launch = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "step": step,
        "command": redact(request.command),
        "host": platform.node(),
        "ranks": ranks,
        "commit": code["commit"],
        "diff": diff,
        "versions": {"python": platform.python_version(), **versions},
    }
    record["launches"].append(launch)
    files.write_text(folder.record, files.to_json(record, indent=2))
    return record["id"]
