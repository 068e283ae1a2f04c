import gc
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from instep.runner.report import curves
from instep.utils.files import one_at_a_time
from tests import ROOT
from tests.helpers import GPU, PATIENCE, TINY, TRAIN, Command

# The tests of an extra that has been deleted.
collect_ignore = [
    path
    for path in ROOT.glob("tests/extras/*/")
    if not (ROOT / "src/extras" / path.name / "__init__.py").exists()
]

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("quick")


def pytest_collection():
    gc.disable()  # it would search the libraries' objects again after each import


def pytest_collection_modifyitems(items):
    for item in items:
        if {"start", "on_ranks", "unbroken", "once"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("thorough") and "tests/extras/" in item.nodeid:
            item.add_marker(pytest.mark.lengthy)  # CI has time only for an extra's main tests
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs CUDA"))
        if item.get_closest_marker("gpu") and not GPU:
            item.add_marker(pytest.mark.skip(reason="needs a GPU, or `make test-device`"))
    gc.freeze()  # all is imported, and need not be searched for garbage again
    gc.enable()


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder that all pytest workers see."""
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def _sealed_off(shared):
    """No test may reach the user's W&B account, caches, SLURM job or `make` options."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            # `make test ARGS=...` hands ARGS on to every other `make`, in both ways.
            if name.startswith(("WANDB_", "SLURM_", "SBATCH_")) or name in ("ARGS", "MAKEFLAGS"):
                patch.delenv(name)
        for name in (
            "NETRC",
            "WANDB_CONFIG_DIR",
            "WANDB_CACHE_DIR",
            "WANDB_DATA_DIR",
            "XDG_CACHE_HOME",
        ):
            patch.setenv(name, str(shared / name.lower()))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or every start compiles src/
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def _no_spinning():
    """With more ranks than cores, gloo's thread would interrupt a lock's holder, and then spin."""
    if hasattr(os, "SCHED_BATCH"):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


@pytest.fixture(scope="session", autouse=True)
def _signals_reach_commands():
    """Under `nohup` or `&` these are ignored, which commands would inherit. A handler is not."""
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _no_curves(request, monkeypatch):
    """Drawing takes a fifth of a tiny run. Commands still draw, and so do tests of the curves."""
    if "curves" not in request.node.name:
        monkeypatch.setattr(curves, "draw_run", lambda folder: None)


@pytest.fixture
def start(tmp_path):
    """Starts a command, and kills whatever is left of it after the test."""
    started = []

    def start(*words, cwd=tmp_path, **options):
        started.append(Command(words, cwd, **options))
        return started[-1]

    yield start
    for command in started:
        command.kill()


@pytest.fixture
def tiny(start):
    """Starts `train.py experiment=tiny run_dir=run`."""
    return lambda *words, **options: start(*TRAIN, *TINY, "run_dir=run", *words, **options)


@pytest.fixture
def inject(monkeypatch, tmp_path):
    """Sets the fault for runs in this process, and returns the folder of their notes."""

    def inject(**fault):
        notes = tmp_path / f"notes-{len(list(tmp_path.glob('notes-*')))}"
        notes.mkdir()
        monkeypatch.setenv("NOTES", str(notes))
        monkeypatch.setenv("FAULT", json.dumps(fault))
        return notes

    return inject


@pytest.fixture(scope="session")
def once(shared):
    """Fills a folder once for all tests and workers."""

    def once(name, fill):
        home = shared / name
        home.mkdir(exist_ok=True)
        with one_at_a_time(home):
            if not (home / "done").exists():
                shutil.rmtree(home / "content", ignore_errors=True)
                (home / "content").mkdir()
                fill(home / "content")
                (home / "done").touch()
        return home / "content"

    return once


def run_to_end(words, folder):
    command = Command(words, folder)
    try:
        return command.ends(within=3 * PATIENCE)  # it may make a hundred runs
    finally:
        command.kill()


@pytest.fixture(scope="session")
def unbroken(once):
    """The tiny run on so many ranks, never stopped. Its notes are beside it."""

    def unbroken(ranks):
        def fill(folder):
            words = [*TRAIN, *TINY, "run_dir=run", f"trainer.gpus={ranks}"]
            run_to_end(words, folder).notes_folder.rename(folder / "notes")

        return once(f"unbroken-{ranks}", fill) / "run"

    return unbroken


@pytest.fixture(scope="session")
def on_ranks(once):
    """Makes several calls of `fit` on the same ranks. Each gets a folder of its name."""

    def on_ranks(name, ranks, calls, sharing_a_gpu=False):
        def fill(folder):
            listed = {k: {"overrides": c} if isinstance(c, list) else c for k, c in calls.items()}
            (folder / "calls.json").write_text(json.dumps(listed))
            words = [sys.executable, "-m", "tests.on_ranks", "calls.json", ranks]
            run_to_end(words + ["sharing"] * sharing_a_gpu, folder)

        return once(f"{name}-{ranks}", fill)

    return on_ranks
