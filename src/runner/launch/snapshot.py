"""A copy of the code for a queued job."""

import json
import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path

from ...utils.errors import Refused
from ...utils.secrets import redact_file
from ..config import masks
from ..jobs import code_archive, provenance
from ..jobs.request import Request

SIZE_LIMIT = 200 * 2**20
MASKED = (".yaml", ".sh")  # the job does not read the copies of these, so they need no secrets


def plan(requests: Sequence[Request]) -> dict[Path, Path]:
    """The files of src/, conf/, slurm/ and the user's own modules, by their place in the copy."""
    modules = {path for request in requests for path in request.modules}
    copies = {
        Path(name, file.relative_to(tree)): file
        for name, tree in code_archive.trees(modules).items()
        for file in _files(tree)
    }
    if sum(file.stat().st_size for file in copies.values()) > SIZE_LIMIT:
        largest = max(copies.values(), key=lambda file: file.stat().st_size)
        raise Refused(
            f"The code is over {SIZE_LIMIT >> 20} MiB. Move data such as {largest} out of it."
        )
    for file in copies.values():
        if file.suffix == ".py" and _without_secrets(file) != file.read_bytes():
            raise Refused(
                f"{file} holds a password or a token, and the job's copy of it would too. Let the "
                "code read that from an environment variable."
            )
    return copies


def take(copies: dict[Path, Path], folder: Path) -> Path:
    code = next(path for n in count(1) if not (path := folder / f"code-{n}").exists())
    for name, file in copies.items():
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, code / name)
        if file.suffix in MASKED:
            (code / name).write_bytes(_without_secrets(file))
    (code / provenance.SNAPSHOT_RECORD).write_text(json.dumps(provenance.code_state()))
    return code


def _without_secrets(file: Path) -> bytes:
    return redact_file(file.read_bytes().decode("latin-1"), file).encode("latin-1")


def _files(tree: Path) -> list[Path]:
    if tree.is_file():
        return [tree]
    return [file for file in tree.rglob("*") if file.is_file() and _is_code(file.relative_to(tree))]


def _is_code(path: Path) -> bool:
    return not any(part.startswith(".") or part in code_archive.LEFT_OUT for part in path.parts)


def queue(requests: Sequence[Request], file: Path) -> dict[str, str]:
    """Writes the requests without their secrets. Returns those as variables, for the job."""
    variables: dict[str, str] = {}
    for request in requests:
        for secret, source in masks.find(request.config).items():
            name = source if source in os.environ else masks.variable_for(source)
            if variables.setdefault(name, secret) != secret:
                raise Refused(
                    f"The trials of a job array cannot have different secrets in {source}."
                )
    masked = [
        replace(each, config=masks.masked(each.config), command=redact_file(each.command, ".sh"))
        for each in requests
    ]
    file.write_text(json.dumps(list(map(asdict, masked))))
    return variables


def queued_request(file: Path) -> Request:
    """Inside the job: what `slurm.submit_all` queued."""
    requests = json.loads(file.read_text())
    sys.path.insert(0, str(file.parent / "modules"))
    request = Request.from_json(requests[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))])
    modules = sorted(map(str, file.parent.glob("modules/*")))
    return replace(request, config=masks.revealed(request.config), modules=modules)
