"""Runs a Python command in a fork of a process that has imported torch, which saves seconds.

Only other people's libraries are imported ahead. The command is a real process, with its own
session, signals and exit status, and it imports this project itself. A test of the first moments of
a process, before torch is there, asks for `cold=True`.
"""

import atexit
import ctypes
import multiprocessing.forkserver
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

LIBRARIES = ["torch._dynamo", "torch.distributed.run", "hydra.main", "matplotlib.figure"]
READ_AT_IMPORT = {"OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}


def can_run(words, own_variables):
    import torch

    from instep.utils import host

    is_python = words[0] == sys.executable and words[1] != "-X"
    needs_new_imports = own_variables.keys() & {"PYTHONPATH", *READ_AT_IMPORT}
    can_fork = host.is_linux() and not torch.accelerator.is_available()
    return is_python and not needs_new_imports and can_fork


@cache
def _server():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(LIBRARIES)
    with patch.dict(os.environ, READ_AT_IMPORT, TEST_TOKEN="0" * 32):
        multiprocessing.forkserver.ensure_running()
    show_path = [sys.executable, "-c", "import sys; print(*sys.path[1:], sep='\\n')"]
    return context, subprocess.check_output(show_path, text=True).splitlines()


class Process:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, words, cwd, env, log):
        context, path = _server()
        ours, theirs = context.Pipe()
        arguments = words[1:], str(cwd), env | READ_AT_IMPORT, str(log.absolute()), path, theirs
        self._process = context.Process(target=_become_the_command, args=arguments)
        self._process.start()
        theirs.close()
        self.pid = ours.recv()  # only now does it have its own session and token

    @property
    def returncode(self):
        return self._process.exitcode

    def poll(self):
        return self.returncode

    def wait(self):
        self._process.join()
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _become_the_command(words, cwd, env, log, path, connection):
    os.setsid()
    os.chdir(cwd)
    output = os.open(log, os.O_WRONLY | os.O_APPEND)
    for stream, target in enumerate([os.open(os.devnull, os.O_RDONLY), output, output]):
        os.dup2(target, stream)
    # Other processes see the variables that the server began with, so its token is overwritten.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(b"TEST_TOKEN"), env["TEST_TOKEN"].encode(), 32)
    os.environ.clear()
    os.environ.update(env)
    multiprocessing.set_start_method(None, force=True)
    for name in list(sys.modules):
        if name.partition(".")[0] in ("instep", "tests"):
            del sys.modules[name]
    connection.send(os.getpid())
    connection.close()

    try:
        if words[0] == "-c":
            sys.path[:], sys.argv = ["", *path], ["-c", *words[2:]]
            exec(words[1], {"__name__": "__main__"})
        elif words[0] == "-m":
            sys.path[:], sys.argv = [cwd, *path], words[1:]
            runpy.run_module(words[1], run_name="__main__", alter_sys=True)
        else:
            sys.path[:], sys.argv = [str(Path(words[0]).resolve().parent), *path], words
            runpy.run_path(words[0], run_name="__main__")
    finally:
        atexit._run_exitfuncs()
