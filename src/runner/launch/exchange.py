"""Messages between the command, the launcher's agent and the ranks of one node.

On Linux they lie in the command's memory, where no cleaner of TMPDIR and no full disk can reach
them, and the other processes open them through /proc. Elsewhere they are temporary files.
"""

import ctypes
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...utils import host

CLOSE_ON_EXEC = 1
TOPICS = ("order", "forked", "started", "stop", "alive", "result", "failure", "death")


@dataclass(frozen=True)
class Exchange:
    paths: dict[str, str]  # by topic

    def post(self, topic: str, message: Any = True) -> None:
        with suppress(FileNotFoundError), Path(self.paths[topic]).open("ab", buffering=0) as file:
            file.write(f"{json.dumps(message)}\n".encode())

    def read(self, topic: str) -> list[Any]:
        """The whole messages so far, in order. None are left once the command is gone."""
        with suppress(FileNotFoundError):
            return list(map(json.loads, Path(self.paths[topic]).read_bytes().split(b"\n")[:-1]))
        return []


@contextmanager
def opened() -> Iterator[Exchange]:
    with ExitStack() as stack:
        if host.is_linux():
            yield Exchange({topic: _in_memory(topic, stack) for topic in TOPICS})
        else:
            folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            yield Exchange({topic: str(Path(folder, topic)) for topic in TOPICS})


def _in_memory(topic: str, stack: ExitStack) -> str:
    # conda's Python lacks os.memfd_create.
    descriptor = ctypes.CDLL(None).memfd_create(topic.encode(), CLOSE_ON_EXEC)
    stack.callback(os.close, descriptor)
    return f"/proc/{os.getpid()}/fd/{descriptor}"
