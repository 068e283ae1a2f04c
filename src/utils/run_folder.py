"""The files of one run. Every path inside is relative, so a folder can be moved or copied."""

import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from . import files
from .errors import Failure, Interrupted, Refused, RunFailed
from .secrets import redact

FORMAT = 1  # of checkpoints and run folders; raise it only together with a migration
DONE = ("finished", "early_stopped")
LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"


def check_format(version: Any, path: Path) -> None:
    if not isinstance(version, int) or version > FORMAT:
        raise Refused(
            f"{path} has format {version}, but this code knows formats up to {FORMAT}. "
            "Open it with the newer code that wrote it."
        )


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.summary = self.path / "summary.json"
        self.log = self.path / "log.txt"
        self.error = self.path / "error.txt"
        self.predictions = self.path / "predictions.csv"  # of an evaluation
        self.checkpoints = self.path / "checkpoints"
        self.live = self.path / ".live"  # exists while ranks are at work
        self._lock_file = self.path / ".lock"
        self._lock: int | None = None

    def own_paths(self) -> set[Path]:
        """What a training run may have written here, short of its end."""
        named = [self.config, self.record, self.metrics, self.summary, self.log, self.error]
        named += [self.checkpoints, self.live, self._lock_file]
        others = ("launch-*.diff", "media", "profile", "wandb", "tensorboard")
        found = {path for pattern in others for path in self.path.glob(pattern)}
        return found | set(filter(Path.exists, named))

    def check_format(self) -> None:
        """A training run states its format in run.json, and an evaluation in its summary."""
        for path in filter(Path.exists, (self.record, self.summary)):
            check_format(json.loads(path.read_text("utf-8")).get("format", 1), self.path)

    def read_summary(self) -> dict[str, Any]:
        return json.loads(self.summary.read_text("utf-8")) if self.summary.exists() else {}

    def update_summary(self, **fields: Any) -> None:
        files.write_text(self.summary, files.to_json(self.read_summary() | fields, indent=2))

    def mark(self, failure: Failure) -> None:
        """Records how the run ended, as far as a full disk allows."""
        status = "interrupted" if isinstance(failure, Interrupted) else "failed"
        with suppress(OSError):
            self.update_summary(status=status, reason=redact(str(failure)))
            if isinstance(failure, RunFailed):
                files.write_text(self.error, redact(f"{failure}\n\n{failure.details}"))

    def history(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl. A kill or a power cut can leave some broken."""
        lines = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with suppress(ValueError):
                lines.append(json.loads(line))
        return lines

    def rewind(self, step: int) -> None:
        """Forgets what was logged after `step`, since those steps are about to run again."""
        kept = (files.to_json(line) for line in self.history() if line["step"] <= step)
        files.write_text(self.metrics, "".join(kept))

    def saved(self) -> list[Path]:
        return sorted(self.checkpoints.glob("*.pt"))

    def stamp(self) -> list[int]:
        """Changes when a run starts, saves or ends here."""
        paths = (self.record, self.summary, self.checkpoints)
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]

    def lock(self) -> None:
        """Locks the folder. The system drops the lock when the process dies, however it dies."""
        self._lock = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        if _is_taken(self._lock, os.F_TLOCK):
            self.unlock()
            raise self.in_use()

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def is_live(self) -> bool:
        """Whether another process holds the folder."""
        if not self._lock_file.exists():
            return False
        with self._lock_file.open() as file:
            return _is_taken(file.fileno(), os.F_TEST)

    def in_use(self) -> Refused:
        return Refused(f"{self.path} is in use by a live run. Stop it, or choose another run_dir.")


def _is_taken(descriptor: int, command: int) -> bool:
    try:
        os.lockf(descriptor, command, 0)
    except OSError as error:  # other errors mean a file system without locks
        return error.errno in (errno.EACCES, errno.EAGAIN)
    return False


def find_checkpoint(source: str | Path) -> Path:
    """A checkpoint file itself, or a run folder's best one."""
    source = Path(source)
    folder = RunFolder(source).checkpoints
    for path in (source, folder / BEST, folder / LAST):
        if path.is_file():
            return path
    what = "holds no checkpoint" if source.is_dir() else "does not exist"
    raise Refused(f"{source} {what}. Name a trained run's folder, or a .pt file from it.")
