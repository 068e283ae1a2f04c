"""Takes from this project what macOS lacks. Python imports it, if its folder is in PYTHONPATH.

torch and the other libraries were built for Linux, and keep what they need.
"""

import os
import platform
import select
import signal
import sys
from functools import partial

FUNCTIONS = {
    os: "pipe2 memfd_create pidfd_open sched_getaffinity sched_setaffinity fdatasync posix_fadvise",
    signal: "sigtimedwait sigwaitinfo",
    select: "epoll poll",  # macOS has the second, but not for a terminal
}


def is_ours(frame):
    while frame and "pathlib" in frame.f_code.co_filename:
        frame = frame.f_back
    file = frame.f_code.co_filename if frame else ""
    if file.startswith((sys.prefix, sys.base_prefix)) or "/tests/" in file:
        return False
    return "/src/" in file or "/scripts/" in file  # some tests run a copy of the project


def only_for_others(name, function):
    def call(*args, **kwargs):
        if is_ours(sys._getframe(1)):
            raise AttributeError(f"macOS has no {name}")
        return function(*args, **kwargs)

    return partial(call)  # like the original, it does not become a method of a class


def refuse(event, args):
    if event in ("open", "os.listdir") and str(args[0]).startswith(("/proc", "/sys", "/dev/shm")):
        if is_ours(sys._getframe(1)):
            raise FileNotFoundError(2, "macOS has no such file", args[0])
    elif event == "ctypes.dlsym" and args[1] in ("memfd_create", "prctl", "malloc_trim"):
        raise AttributeError(f"macOS has no {args[1]}")
    elif event == "socket.bind" and str(args[1]).startswith("\0"):
        raise OSError("macOS has no abstract sockets")


for module, names in FUNCTIONS.items():
    for name in filter(vars(module).__contains__, names.split()):
        setattr(module, name, only_for_others(name, getattr(module, name)))
real_system = platform.system
platform.system = lambda: "Darwin" if is_ours(sys._getframe(1)) else real_system()
sys.addaudithook(refuse)
