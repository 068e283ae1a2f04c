"""What this machine has. A laptop may run macOS, so nothing else may count on Linux."""

import os
import platform
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("/sys/fs/cgroup")
# For both versions of cgroups: the folder, the file of the limit, and what cannot be reclaimed.
_MEMORY_LIMITS = (
    ("", "memory.max", ("anon", "shmem")),
    ("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
)


def is_linux() -> bool:
    return platform.system() == "Linux"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if is_linux() else os.cpu_count() or 1


def peak_memory() -> int:
    """Of this process, in bytes."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1024 if is_linux() else 1)


def free_memory() -> int:
    """In bytes. A SLURM job or a container may have a limit far below the machine's."""
    free = [psutil.virtual_memory().available]
    with suppress(OSError):
        if is_linux():
            free += room_in_cgroups(Path("/proc/self/cgroup").read_text(), CGROUPS)
    return min(free)


def room_in_cgroups(memberships: str, root: Path) -> Iterator[int]:
    """The bytes that are left in this process's group, and in each group above it."""
    paths = dict(line.split(":", 2)[1:] for line in memberships.splitlines())
    for controller, limit, taken in _MEMORY_LIMITS:
        own = Path(paths.get(controller, "").lstrip("/"))
        for group in (root / controller / each for each in (own, *own.parents)):
            with suppress(OSError, ValueError):  # it has no limit
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                yield int((group / limit).read_text()) - sum(int(used.get(n, 0)) for n in taken)
