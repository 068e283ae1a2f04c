"""Locking a run folder for all ranks, and leaving no trace of a run that was refused."""

import shutil
import uuid
from pathlib import Path

from ...engine.checkpoints import VISIBLE_SECONDS, save_barrier
from ...utils import distributed, files
from ...utils.errors import Refused
from ...utils.run_folder import RunFolder


class RunLock:
    """Rank 0's hold on a folder."""

    def __init__(self, folder: RunFolder) -> None:
        self.folder, path = folder, folder.path
        try:
            self.remove_folder = files.make_folder(path)
            self.found = set(path.iterdir())
            folder.lock()
        except OSError as error:
            raise Refused(f"run_dir {path} cannot be written: {error.strerror}.") from None

    def release(self) -> None:
        shutil.rmtree(self.folder.live, ignore_errors=True)
        self.folder.unlock()

    def undo_if_new(self) -> None:
        """Removes a run that began under this lock and saved nothing, and no one else's files."""
        if self.folder.record in self.found or self.folder.saved():
            return
        for path in self.folder.own_paths() - self.found:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        self.remove_folder()


def check_shared(folder: RunFolder, timeout: float) -> None:
    """Makes sure at start-up that every rank sees rank 0's folder, and not one of that name."""

    def leave_mark() -> Path:
        folder.live.mkdir(exist_ok=True)
        mark = folder.live / uuid.uuid4().hex
        mark.touch()
        return mark

    mark = distributed.on_rank_zero("marking the run folder", leave_mark)
    blind = save_barrier(mark, b"", min(timeout, VISIBLE_SECONDS))
    hosts = distributed.hosts()
    if blind:
        raise Refused(
            f"Ranks {blind} on {', '.join(sorted({hosts[rank] for rank in blind}))} cannot see "
            f"{folder.path}. Set run_dir to a folder on a file system that all nodes share."
        )
