"""A copy of the code for a queued job."""

import json
import os
import shutil
import site
import sys
import sysconfig
from itertools import count
from pathlib import Path

from ...utils.errors import Refused
from ...utils.project import PACKAGE, ROOT, SOURCE
from ...utils.secrets import holds_key
from ..config import Config, find_targets
from ..jobs import provenance
from ..jobs.request import Request

SIZE_LIMIT = 200 * 2**20
_LEFT_OUT = ("__pycache__", "runs", "wandb")


def plan(configs: list[Config]) -> dict[Path, Path]:
    """The files of src/, conf/, slurm/ and the user's own modules, by their place in the copy."""
    trees = {"src": SOURCE, "slurm": ROOT / "slurm", "conf": ROOT / "conf"}
    trees |= {f"modules/{path.name}": path for path in _own_modules(configs)}
    copies = {
        Path(name, file.relative_to(tree)): file
        for name, tree in trees.items()
        for file in _files(tree)
    }
    if sum(file.stat().st_size for file in copies.values()) > SIZE_LIMIT:
        largest = max(copies.values(), key=lambda file: file.stat().st_size)
        raise Refused(
            f"The code is over {SIZE_LIMIT >> 20} MiB. Move data such as {largest} out of it."
        )
    for file in copies.values():
        if holds_key(file.read_text("latin-1")):
            raise Refused(f"{file} holds a W&B API key. Take it out, and use `wandb login`.")
    return copies


def take(copies: dict[Path, Path], folder: Path) -> Path:
    code = next(path for n in count(1) if not (path := folder / f"code-{n}").exists())
    for name, file in copies.items():
        (code / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, code / name)
    (code / provenance.SNAPSHOT_RECORD).write_text(json.dumps(provenance.code_state()))
    return code


def _files(tree: Path) -> list[Path]:
    if tree.is_file():
        return [tree]
    return [file for file in tree.rglob("*") if file.is_file() and _is_code(file.relative_to(tree))]


def _is_code(path: Path) -> bool:
    return not any(part.startswith(".") or part in _LEFT_OUT for part in path.parts)


def _own_modules(configs: list[Config]) -> set[Path]:
    """Imported modules that are no library's: the configs' targets, and their neighbours."""
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    paths = {}
    for name, module in list(sys.modules.items()):
        spec = getattr(module, "__spec__", None)
        if "." not in name and name not in (PACKAGE, "bootstrap", "__main__") and spec is not None:
            places = list(spec.submodule_search_locations or [spec.origin] * spec.has_location)
            if places and not any(map(Path(places[0]).is_relative_to, libraries)):
                paths[name] = Path(places[0]).absolute()
    named = {target.partition(".")[0] for target in find_targets(configs)}
    homes = {paths[name].parent for name in named & paths.keys()}
    return {path for path in paths.values() if path.parent in homes}


def queued_request(file: Path) -> Request:
    """Inside the job: what `slurm.submit_all` queued."""
    requests = json.loads(file.read_text())
    sys.path.insert(0, str(file.parent / "modules"))
    return Request.from_json(requests[int(os.environ.get("SLURM_ARRAY_TASK_ID", 0))])
