"""The files of one run. Every path inside is relative, so a folder can be moved or copied."""

import errno
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from . import files, metrics_file
from .errors import Failure, Interrupted, Refused, RunFailed
from .secrets import redact

FORMAT = 1  # of checkpoints and run folders; raise it only together with a migration
SHARDED_FORMAT = 2  # of a checkpoint that lists shards
DONE = ("finished", "early_stopped")
LAST, PREVIOUS, BEST = "last.pt", "previous.pt", "best.pt"
SHARDS = "shards"  # a folder beside those, and the key under which a checkpoint lists its own
# Any other file in checkpoints/ is the user's.
OWN_CHECKPOINT = re.compile(r"(last|previous|best|step_\d{8,})\.pt")
OWN_SHARDS = re.compile(r"\d{8,}-[0-9a-f]{8}")


def check_format(version: Any, path: Path, newest: int = FORMAT) -> None:
    if not isinstance(version, int) or version > newest:
        raise Refused(
            f"{path} has format {version}, but this code knows formats up to {newest}. "
            "Open it with the newer code that wrote it."
        )


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config = self.path / "config.yaml"
        self.record = self.path / "run.json"
        self.metrics = self.path / "metrics.jsonl"
        self.cut_metrics = self.path / "metrics.cut.jsonl"
        self.speed = self.path / "speed.jsonl"
        self.summary = self.path / "summary.json"
        self.log = self.path / "log.txt"
        self.error = self.path / "error.txt"
        self.curves = self.path / "curves.png"
        self.predictions = self.path / "predictions.csv"  # of an evaluation
        self.checkpoints = self.path / "checkpoints"
        self.export = self.path / "export"  # what `Task.export_best` writes
        self.live = self.path / ".live"  # exists while ranks are at work
        self._lock_file = self.path / ".lock"
        self._lock: int | None = None

    def own_paths(self) -> set[Path]:
        """What a training run may have written here, short of its end."""
        named = [self.config, self.record, self.metrics, self.summary, self.log, self.error]
        named += [self.speed, self.checkpoints, self.live, self._lock_file]
        others = ("launch-*.*", "code-*.zip", "media", "profile", "wandb", "tensorboard")
        found = {path for pattern in others for path in self.path.glob(pattern)}
        return found | set(filter(Path.exists, named))

    def check_format(self) -> None:
        """A training run states its format in run.json, and an evaluation in its summary."""
        for content in (self.read_record(), self.read_summary()):
            check_format(content.get("format", 1), self.path)

    def read_record(self) -> dict[str, Any]:
        return files.read_json(self.record)

    def launches(self) -> list[dict[str, Any]]:
        return self.read_record().get("launches", [])

    def read_summary(self) -> dict[str, Any]:
        return files.read_json(self.summary)

    def update_summary(self, **fields: Any) -> None:
        files.write_text(self.summary, files.to_json(self.read_summary() | fields, indent=2))

    def mark(self, failure: Failure, **fields: Any) -> None:
        """Records how the run ended, even on a full disk."""
        status = "interrupted" if isinstance(failure, Interrupted) else "failed"
        fields |= {"status": status, "reason": redact(str(failure))}
        with suppress(OSError):
            try:
                self.update_summary(**fields)
            except OSError:  # there is no room for a new file, but the old one has its own
                with self.summary.open("r+", encoding="utf-8") as file:
                    file.write(files.to_json(self.read_summary() | fields))
                    file.truncate()
            if isinstance(failure, RunFailed):
                files.write_text(self.error, redact(f"{failure}\n\n{failure.details}"))

    def history(self) -> list[dict[str, Any]]:
        return list(metrics_file.read(self.metrics))

    def last_step(self) -> int:
        """The run's last sign of life. After a kill, the summary may be behind the metrics."""
        return max(self.read_summary().get("step", 0), metrics_file.last_step(self.metrics))

    def rewind(self, step: int, source: "RunFolder | None" = None) -> None:
        """Keeps the metrics up to `step`, since the later steps are about to run again.

        What is cut goes to another file. With a `source`, the lines come from that run.
        """
        with files.replacing(self.metrics) as new:
            with new.open("wb") as kept, ExitStack() as opened:
                cut = None
                for line_step, line in metrics_file.lines((source or self).metrics):
                    if line_step is not None and line_step <= step:
                        kept.write(line)
                    elif source is None:
                        cut = cut or opened.enter_context(self.cut_metrics.open("ab"))
                        cut.write(line)
            if cut:
                files.flush(self.cut_metrics)
            files.flush(new)

    def saved(self) -> list[Path]:
        return sorted(p for p in self.checkpoints.glob("*.pt") if OWN_CHECKPOINT.fullmatch(p.name))

    def stamp(self) -> list[int]:
        """Changes when a run starts, saves or ends here."""
        paths = (self.record, self.summary, self.checkpoints)
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in paths]

    def lock(self) -> None:
        """Locks the folder. The system drops the lock when the process dies, however it dies.

        Not with filelock: its `flock` stays within one node on some cluster file systems.
        """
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
