"""Finds runs, and reads what is needed to compare them."""

import hashlib
import json
import os
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import yaml

from ....runner import config as configs
from ....runner.config.upgrading import upgraded
from ....utils.errors import Refused
from ....utils.run_folder import DONE, LAST, RunFolder
from .. import sweep_table
from ..status import scores_of, status_of
from ..trials import REPEATS

# With OmegaConf, a thousand configs would take half a minute. A stored one is resolved already.
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(eq=False)
class Stored:
    """A run or an evaluation."""

    folder: RunFolder
    name: str
    source: str  # the path under which the user has named it, or the folder that holds it
    swept: dict[str, Any]  # the values that its sweep gave it

    @cached_property
    def settings(self) -> dict[str, Any]:
        self.folder.check_format()
        try:
            return configs.settings(upgraded(yaml.load(self.folder.config.read_bytes(), _Loader)))
        except (yaml.YAMLError, AttributeError) as error:
            raise Refused(f"{self.folder.config} is not a run's config: {error}") from None

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self.folder.read_summary()

    @cached_property
    def status(self) -> str:
        return status_of(self.folder)

    @property
    def is_done(self) -> bool:
        return self.status in DONE

    @cached_property
    def scores(self) -> dict[str, Any]:
        return scores_of(self.folder)

    @property
    def repeat(self) -> tuple:
        """Its seed and fold."""
        return tuple(self.settings.get(key) for key in REPEATS)

    @cached_property
    def launches(self) -> list[dict[str, Any]]:
        return self.folder.launches()

    def archive(self, launch: dict[str, Any]) -> Path | None:
        path = (self.folder.path / launch["code"]).resolve() if "code" in launch else None
        return path if path and zipfile.is_zipfile(path) else None

    @cached_property
    def data(self) -> dict[str, Any] | None:
        """What its last checkpoint remembers of the data, if that is still there."""
        from ....utils import checkpoint_file  # imports torch

        with suppress(OSError, Refused):
            about = checkpoint_file.read(self.folder.checkpoints / LAST, verify=False)["data"]
            sources = (about.get("samples") or {}).get("sources")
            content = json.dumps([about["fingerprint"], sources], default=_as_json)
            sizes = ", ".join(f"{size} {name}" for name, size in about["sizes"].items())
            return {"sizes": sizes, "content": hashlib.sha256(content.encode()).hexdigest()[:12]}
        return None


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else repr(value)


@cache  # a sweep's trials share one archive
def checksums(archive: Path) -> dict[str, int]:
    """Of each Python file. What a YAML file has changed shows in the config."""
    with zipfile.ZipFile(archive) as opened:
        return {
            each.filename: each.CRC for each in opened.infolist() if each.filename[-3:] == ".py"
        }


def find(paths: Sequence[Path]) -> tuple[list[Stored], list[str]]:
    """The runs, and the names of the trials that a sweep has planned but not started."""
    found: dict[Path, tuple[str, dict[str, Any]]] = {}
    for given in paths:
        inside = _inside(given.resolve())
        if not any(RunFolder(folder).config.exists() for folder in inside):
            raise Refused(f"{given} is neither a run nor a folder of runs.")
        for folder, swept in inside.items():
            found.setdefault(folder, (str(given), swept))
    home = os.path.commonpath([folder.parent for folder in found])
    runs = [Stored(RunFolder(f), os.path.relpath(f, home), *rest) for f, rest in found.items()]
    started = [run for run in runs if run.folder.config.exists()]
    return started, [run.name for run in runs if not run.folder.config.exists()]


def _inside(path: Path, depth: int = 2) -> dict[Path, dict[str, Any]]:
    if RunFolder(path).config.exists():
        return {path: _planned(path.parent).get(path.name, {})}
    if planned := _planned(path):
        return {path / name: swept for name, swept in planned.items()}
    folders = sorted(path.glob("*/")) if depth else []
    return {run: swept for each in folders for run, swept in _inside(each, depth - 1).items()}


def _planned(sweep: Path) -> dict[str, dict[str, Any]]:
    return {name: trial["overrides"] for name, trial in sweep_table.trials(sweep).items()}
