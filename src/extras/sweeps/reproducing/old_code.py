"""Whether a run's kept code is the user's own, and a copy of it that can be run."""

import hashlib
import json
import re
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ....kept_code import Archive
from ....runner.config import Config, find_targets
from ....runner.config.hydra_private import locate
from ....runner.jobs.code_archive import LEFT_OUT, SUFFIXES
from ....runner.jobs.provenance import SNAPSHOT_RECORD
from ....utils.errors import Refused
from ....utils.project import PACKAGE, ROOT, SOURCE, git

MODULES = "modules/"  # in an archive: the user's own, from outside src/


def contents(archive: Archive) -> dict[str, bytes]:
    """Each file as it ran."""
    for name in archive.files:
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise Refused(f"{archive.path} holds {name}, which would lie outside its folder.")
    return {name: archive.read(place) for place, name in archive.names.items()}


def unknown_files(files: dict[str, bytes]) -> list[str]:
    """The Python files that this checkout neither has, nor has ever had under their name."""
    history = _history()

    def is_known(name: str, content: bytes) -> bool:
        own = name.removeprefix(MODULES)
        if any(path.read_bytes() == content for path in _todays(name)):
            return True
        paths = history[hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()]
        return name in paths or (own != name and any(f"/{p}".endswith(f"/{own}") for p in paths))

    return [name for name in files if name.endswith(".py") and not is_known(name, files[name])]


def unknown_targets(config: Config, files: dict[str, bytes]) -> list[str]:
    """The core judges a `_target_` that exists today. Any other must be defined in these files."""

    def is_defined(target: str) -> bool:
        module, _, name = target.rpartition(".")
        package, _, inside = module.replace(".", "/").partition("/")
        stem = f"src/{inside}" if package == PACKAGE else f"{MODULES}{package}/{inside}".rstrip("/")
        source = files.get(f"{stem}.py") or files.get(f"{stem}/__init__.py") or b""
        return bool(re.search(rf"(?m)^(class|def) {re.escape(name)}\b", source.decode("latin-1")))

    def exists(target: str) -> bool:
        with suppress(ImportError, ValueError):
            return locate(target) is not None
        return False

    targets = (re.sub(r"^\$\{pkg:(.*)\}$", rf"{PACKAGE}.\1", t) for t in find_targets(config))
    return [target for target in targets if not (is_defined(target) or exists(target))]


def _todays(name: str) -> list[Path]:
    """The files that a run would import today in place of this one."""
    top, _, inside = name.partition("/")
    homes = {"src": [str(SOURCE)], "modules": sys.path}.get(top, [])
    return [path for home in homes if (path := Path(home, inside).absolute()).is_file()]


def _history() -> dict[str, set[str]]:
    """By git's id for a file's content: the paths that it has had. Other people's branches, which
    were only fetched, do not count.
    """
    ours = "HEAD", "--branches", "--tags"
    changes = "--format=", "--raw", "--no-abbrev", "--no-renames", "-m", "-z", "--relative"
    paths = defaultdict(set)
    for blob, path in re.findall(r"(\w{40}) [AMT]\0([^\0]+)", git("log", *ours, *changes)):
        paths[blob].add(path)
    return paths


def unpack(archive: Archive, folder: Path, is_trusted: bool) -> None:
    """An archive holds only code. The data files that lay beside it are linked from today's."""
    beside: dict[Path, Path] = {}
    tracked = {ROOT / name for name in git("ls-files", "-z").split("\0")}
    for name, content in contents(archive).items():
        if name.endswith(SUFFIXES):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        if name.startswith("src/"):
            beside[(folder / name).parent] = (SOURCE / name[len("src/") :]).parent
        elif name.startswith(MODULES):
            place = Path(archive.record["paths"][name])  # a stranger's run could name any
            if is_trusted or place in tracked or place in _todays(name):
                beside[(folder / name).parent] = place.parent
    for ours, todays in beside.items():
        for path in todays.glob("[!.]*"):
            if not (ours / path.name).exists() and _is_data(path):
                (ours / path.name).symlink_to(path)
    (folder / SNAPSHOT_RECORD).write_text(json.dumps(archive.record["git"]))


def _is_data(path: Path) -> bool:
    is_code = path.name.endswith((*SUFFIXES, ".pyc", ".so")) or any(path.glob("*.py"))
    return not (is_code or path.name in LEFT_OUT)
