"""A job that starts again runs the code of its first start, whatever has been edited since.

The first start keeps its code in an archive: see runner/jobs/code_archive.py. Here, Python is made
to import from that. The modules keep their paths, so they still find the files beside them.
The package calls this before it imports anything else.
"""

import hashlib
import json
import linecache
import os
import re
import sys
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

from .utils.secrets import REDACTED

VARIABLE = "INSTEP_CODE"  # names the archive, for a process that we start ourselves
RECORD = "code.json"  # in the archive: where each file was, the commit and the diff
# Variables that slurm/multinode.sh sets, for launcher.restarts.
FAILED_STEPS = "INSTEP_FAILED_STEPS"
ASKS_FOR_RESTART = "INSTEP_ASK_RESTART"


class Archive:
    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            self.record = json.loads(archive.read(RECORD))
            self.files = {name: archive.read(name) for name in self.record["paths"]}
        self.names = {Path(place): name for name, place in self.record["paths"].items()}

    def read(self, path: Path) -> bytes:
        """The file as it was. A line that held a secret is taken from today's file."""
        content = self.files[self.names[path]]
        if self.names[path] not in self.record["redacted"] or not path.exists():
            return content
        todays, lines = iter(path.read_bytes().splitlines()), content.splitlines()
        for number, line in enumerate(lines):
            if REDACTED.encode() in line:
                pattern = re.compile(b".+".join(map(re.escape, line.split(REDACTED.encode()))))
                lines[number] = next(filter(pattern.fullmatch, todays), line)
        return b"\n".join([*lines, b""])

    def find_spec(self, name: str, folders: Sequence[str] | None, _: Any = None) -> Any:
        """Python asks this at each import. It answers only for a module that has changed."""
        for folder in sys.path if folders is None else folders:
            module = Path(folder, name.rpartition(".")[2]).absolute()
            for path in (module / "__init__.py", module.with_name(f"{module.name}.py")):
                if path in self.names:
                    return self._spec_if_changed(name, path)
        return None

    def _spec_if_changed(self, name: str, path: Path) -> ModuleSpec | None:
        source = self.read(path)
        if path.exists() and path.read_bytes() == source:
            return None
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[str(path)] = len(source), None, lines, str(path)  # for tracebacks
        return spec_from_file_location(name, path, loader=_Loader(name, str(path), source))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self.source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.source, self.path, "exec", dont_inherit=True)


def in_use() -> Archive | None:
    return next((finder for finder in sys.meta_path if isinstance(finder, Archive)), None)


def use_if_restarted() -> None:
    named, note = os.environ.get(VARIABLE), note_of_this_job()
    with suppress(FileNotFoundError):  # the first start has not come that far
        # torchrun does not count a restart for a new node. SLURM's job ids come round again.
        if not named and note and (is_restarted() or "SLURM_JOB_ID" not in os.environ):
            named = note.read_text()
        if named and not in_use():
            sys.meta_path.insert(0, Archive(Path(named)))


def is_restarted() -> bool:
    """Whether SLURM, our job script or torchrun has started this job again."""
    counts = (int(os.environ.get(f"{by}_RESTART_COUNT", 0)) for by in ("SLURM", "TORCHELASTIC"))
    return any(counts) or bool(os.environ.get(FAILED_STEPS)) or ASKS_FOR_RESTART in os.environ


def note_of_this_job() -> Path | None:
    """The file that leads to the archive. A restart needs it before it knows the run's folder."""
    command = hashlib.sha256(json.dumps(sys.argv[1:]).encode()).hexdigest()[:6]
    if "SLURM_JOB_ID" in os.environ:  # in the folder of the job's log, which all nodes see
        return Path(f".slurm-{os.environ['SLURM_JOB_ID']}-{command}.code").absolute()
    # LOGS/attempt_N/RANK/error.json, where LOGS is new for each call of torchrun
    logs, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
    return Path(logs, f"{command}.code") if found else None
