"""The project's name and folders, in a checkout or as an installed package."""

import os
from contextlib import suppress
from pathlib import Path

PACKAGE = __name__.partition(".")[0]
SOURCE = Path(__file__).resolve().parents[1]
ROOT = SOURCE if (SOURCE / "conf").is_dir() else SOURCE.parent  # holds conf/ and slurm/


def cache_folder(name: str) -> Path:
    """A folder for downloads and prepared data, shared by all runs. It may be read-only."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / PACKAGE / name
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder
