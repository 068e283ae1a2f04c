"""Every run keeps its code: the source files of the project and of the user's own modules.

They lie in a zip file that is named by its content.
"""

import hashlib
import json
import os
import sys
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from ... import kept_code
from ...kept_code import Archive
from ...utils import files, secrets
from ...utils.errors import first_few
from ...utils.logging.console import warn
from ...utils.project import PACKAGE, ROOT, SOURCE, is_of_a_library
from ...utils.run_folder import RunFolder
from ..config import Config, find_targets
from .request import Request

SUFFIXES = (".py", ".yaml", ".sh")
LARGEST_FILE = 2**20
MOST_ENTRIES = 500  # a folder with more holds data, and is not searched further
LEFT_OUT = ("__pycache__", "runs", "wandb")


def trees(modules: Iterable[str]) -> dict[str, Path]:
    """The folders and files that hold code, by their names in a copy."""
    found = {"src": SOURCE, "slurm": ROOT / "slurm", "conf": ROOT / "conf"}
    return found | {f"modules/{Path(path).name}": Path(path) for path in modules}


def own_modules(config: Config) -> list[str]:
    """Imported modules that are no library's: the config's targets, and their neighbours."""
    paths = {}
    for name, module in list(sys.modules.items()):
        spec = None if "." in name else getattr(module, "__spec__", None)
        if name not in (PACKAGE, "bootstrap", "__main__") and spec is not None:
            places = list(spec.submodule_search_locations or [spec.origin] * spec.has_location)
            if places and not is_of_a_library(places[0]):
                paths[name] = Path(places[0]).absolute()
    named = {target.partition(".")[0] for target in find_targets(config)}
    homes = {paths[name].parent for name in named & paths.keys()}
    return sorted({str(path) for path in paths.values() if path.parent in homes})


def _source_files(request: Request) -> dict[str, Path]:
    found = {
        Path(name, file.relative_to(tree)).as_posix(): file
        for name, tree in trees(request.modules).items()
        for file in _files_in(tree, SUFFIXES)
    }
    own = Path(request.config_dir).resolve() if request.config_dir else None
    for file in _files_in(own, (".yaml",)) if own else ():
        if own and file not in found.values():
            found[f"config-dir/{file.relative_to(own).as_posix()}"] = file
    return found


def _files_in(tree: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    if tree.is_file() and tree.name.endswith(suffixes):
        yield tree
    for folder, inner, names in os.walk(tree):
        is_run = "summary.json" in names or "sweep.json" in names
        holds_data = is_run or len(inner) + len(names) > MOST_ENTRIES
        inner[:] = sorted(n for n in inner if not (holds_data or n[0] == "." or n in LEFT_OUT))
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(suffixes))
        if not is_run:
            yield from (p for p in paths if p.is_file() and p.stat().st_size <= LARGEST_FILE)


@cache  # for the many runs of a script
def _without_secrets(content: bytes, name: str, _known: frozenset[str]) -> bytes:
    return secrets.redact_file(content.decode("latin-1"), name).encode("latin-1")


def _todays(paths: dict[str, Path]) -> tuple[dict[str, bytes], list[str]]:
    """The files' contents without secrets, and the names of those that held any."""
    known, read = frozenset(secrets.known()), {k: path.read_bytes() for k, path in paths.items()}
    clean = {name: _without_secrets(content, name, known) for name, content in read.items()}
    return clean, [name for name in read if clean[name] != read[name]]


def keep(folder: RunFolder, request: Request, git: dict[str, Any]) -> Path:
    """Returns the archive of the code that runs. `git` has its commit and its diff."""
    home = Path(request.code_folder or folder.path)
    if archive := kept_code.in_use():
        if not (home / archive.path.name).exists():
            files.link(archive.path, home / archive.path.name)
        return home / archive.path.name
    paths = _source_files(request)
    contents, redacted = _todays(paths)
    places = {name: str(path) for name, path in paths.items()}
    hashed = hashlib.sha256(json.dumps([places, git]).encode() + b"\0".join(contents.values()))
    path = home / f"code-{hashed.hexdigest()[:8]}.zip"
    if not path.exists():
        record = json.dumps({"paths": places, "redacted": redacted, "git": git})
        with files.replacing(path) as new:
            with zipfile.ZipFile(new, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as zipped:
                for name, content in (contents | {kept_code.RECORD: record.encode()}).items():
                    zipped.writestr(name, content)
            files.flush(new)
    return path


def kept_since(folder: RunFolder, launches: int) -> str | None:
    """The archive of the run's next launch after so many, if there was one."""
    later = [each["code"] for each in folder.launches()[launches:] if "code" in each]
    return str((folder.path / later[0]).resolve()) if later else None


def note_for_restarts(archive: str | None) -> None:
    """With None, the note is taken away: the job is done."""
    if note := kept_code.note_of_this_job():
        with suppress(OSError):  # a folder that cannot be written must not cost the run
            files.write_text(note, archive) if archive else note.unlink()


def name_changed_files(folder: RunFolder, step: int, request: Request) -> None:
    """For a resume or an evaluation by hand, which run today's code."""
    trained = [each for each in folder.launches() if "code" in each and each["step"] < step]
    if not trained or kept_code.in_use():
        return
    try:
        then = Archive(folder.path / trained[-1]["code"]).files
    except (OSError, KeyError, zipfile.BadZipFile):  # someone has deleted it, say
        return
    now, _ = _todays(_source_files(request))
    # What a config file has changed shows as keys. An evaluation does not import every module.
    names = [n for n in then | now if n.startswith("src/") or (n in then and n in now)]
    if changed := sorted(n for n in names if n.endswith(".py") and then.get(n) != now.get(n)):
        warn(f"This uses today's code. These files differ from the run's:{first_few(changed)}")
