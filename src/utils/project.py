"""The project's name and folders, in a checkout or as an installed package."""

import importlib.util
import os
import site
import subprocess
import sys
import sysconfig
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType

PACKAGE = __name__.partition(".")[0]
SOURCE = Path(__file__).resolve().parents[1]
ROOT = SOURCE if (SOURCE / "conf").is_dir() else SOURCE.parent  # holds conf/ and slurm/
# The parts of the package that run the user's code.
MACHINERY = (
    "engine",
    "extras",
    "loading",
    "runner",
    "utils",
    "api",
    "bootstrap",
    "kept_code",
    "eval",
    "train",
)


def git(*arguments: str) -> str:
    try:
        done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, check=False)
    except FileNotFoundError:  # compute nodes often have no git
        return ""
    return done.stdout.decode(errors="replace")


@cache
def edited_files() -> set[Path]:
    """Those that differ from the template's last commit, or from the origin's, as git knows."""
    if not (ROOT / ".git").exists():
        return set()
    titles = "--grep=^Start from the .* template$", "--grep=^Update the .* template$"
    base = git("log", "-1", "--format=%H", *titles) or git("merge-base", "HEAD", "origin/HEAD")
    names = git("diff", "--name-only", "-z", base.strip() or "HEAD")
    return {ROOT / name for name in names.split("\0")}


def cache_folder(name: str) -> Path:
    """A folder for downloads and prepared data, shared by all runs. It may be read-only."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / PACKAGE / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def is_of_a_library(file: str | Path) -> bool:
    libraries = [sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()]
    return any(map(Path(file).is_relative_to, libraries))


def is_own(module: str) -> bool:
    """Whether an imported module is the user's code: no library's, and none of the machinery."""
    package, _, inside = module.partition(".")
    if package == PACKAGE:
        return inside.partition(".")[0] not in ("", *MACHINERY)
    file = Path(getattr(sys.modules.get(module), "__file__", None) or "")
    # torch.ops, for one, names a file that does not exist.
    return module == "__main__" or (file.is_absolute() and not is_of_a_library(file))


def import_library(module: str) -> ModuleType:
    """A module that a stored run names. An import runs code, so only installed packages get one."""
    if module not in sys.modules:
        package = module.partition(".")[0]
        spec = importlib.util.find_spec(package)
        is_installed = package == PACKAGE or (spec and spec.origin and is_of_a_library(spec.origin))
        if not is_installed or package in sys.stdlib_module_names or "__main__" in module:
            raise ImportError(module)
    return importlib.import_module(module)
