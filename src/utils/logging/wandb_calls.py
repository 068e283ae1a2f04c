"""Lets a task call `wandb.log` and `wandb.watch`, as if it had called `wandb.init` itself.

On rank 0 they reach the job's run. On other ranks, and with another logger, they do nothing. The
task is built before the run is opened, so its constructor's calls are held and made later.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.machinery import PathFinder
from typing import Any

from .. import activity

HELD = ("log", "watch", "unwatch", "define_metric", "save", "alert")
# What `wandb.init` sets in the module, beside `wandb.run`.
GLOBALS = (*HELD, "config", "summary", "log_artifact", "use_artifact")


@dataclass
class _Calls:
    stand_in: Any = None  # a disabled run, while a job is under way
    held: list[tuple[str, tuple, dict]] | None = None
    holding: bool = False
    watching: bool = False  # `watch` has added hooks, which a CUDA graph would not run


calls = _Calls()  # global, as `wandb.run` is


@contextmanager
def routed(logs_to_wandb: bool) -> Iterator[None]:
    """Goes around a job. A run that the user has opened is left in place."""
    if not (logs_to_wandb or "wandb" in sys.modules):
        with ExitStack() as stack:  # the import takes a second, so it waits until a task asks
            hook = _AfterImport(lambda: stack.enter_context(routed(False)))
            sys.meta_path.insert(0, hook)
            stack.callback(sys.meta_path.remove, hook)
            yield
        return
    import wandb

    if wandb.run is not None:
        yield
        return
    before = {name: getattr(wandb, name) for name in ("run", *GLOBALS)}
    if logs_to_wandb:
        calls.stand_in = wandb.init(mode="disabled", reinit="create_new")
        for name in HELD:
            setattr(calls.stand_in, name, partial(_hold, name))
        _point_at(calls.stand_in)
    else:  # `wandb.run` stays None, so a task that opens a run of its own still does
        vars(wandb).update({name: partial(_hold, name) for name in HELD})
        vars(wandb).update(config=wandb.Config(), summary={})  # type: ignore[attr-defined]
    try:
        yield
    finally:
        vars(wandb).update(before)
        vars(calls).update(vars(_Calls()))


@dataclass(eq=False)
class _AfterImport:
    """An import hook that calls `then`, once wandb has been imported."""

    then: Callable[[], object]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "wandb" else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self.then())
        return spec


@contextmanager
def holding() -> Iterator[None]:
    """Goes around the building of a task. What an earlier task asked for is forgotten."""
    calls.held, calls.holding = [], True
    try:
        yield
    finally:
        calls.holding = False


def _hold(name: str, *arguments: Any, **options: Any) -> None:
    if calls.holding and calls.held is not None:
        calls.held.append((name, arguments, options))


def open_and_deliver(open_run: Callable[[], Any]) -> Any:
    """Opens the job's run. From now on the calls reach it."""
    import wandb

    stand_in: Any = calls.stand_in
    if stand_in is None or vars(wandb)["run"] is not stand_in:  # the user has a run of their own
        return open_run()
    wandb.run = None  # or `wandb.login` does nothing
    try:
        run = open_run()
    finally:
        withdraw()

    def log(data: dict[str, Any], step: int | None = None, commit: bool | None = None) -> None:
        # W&B drops a point whose own step goes back, so here too the step is a value.
        with suppress(OSError):  # W&B has died; the logger says so, and training goes on
            run.log({"step": activity.current.step if step is None else step} | data)

    def watch(*arguments: Any, **options: Any) -> None:
        calls.watching = True
        run.watch(*arguments, **options)

    _point_at(run)
    vars(wandb).update(log=log, watch=watch)
    run.config.update(dict(stand_in.config), allow_val_change=True)
    for name, arguments, options in calls.held or ():
        getattr(wandb, name)(*arguments, **options)
    calls.held = None
    return run


def withdraw() -> None:
    """The calls do nothing again, as after the run has failed."""
    if calls.stand_in is not None:
        _point_at(calls.stand_in)


def _point_at(run: Any) -> None:
    import wandb

    vars(wandb).update({name: getattr(run, name) for name in GLOBALS}, run=run)
