"""The public interface. Names load on first use, so that `--help` never waits for torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from . import kept_code

if TYPE_CHECKING:
    from .api import evaluate, fit, load_config
    from .engine.callback import Callback
    from .engine.data import Batch, Data, Plan, Split
    from .engine.schedules import Schedule
    from .engine.task import Outputs, Phase, Task
    from .runner.report.run import Run, load_run
    from .utils.distributed import gather
    from .utils.errors import Refused, RunFailed
    from .utils.logging.logger import Logger
    from .utils.logging.media import Histogram, Image, Table, Text
    from .utils.metrics import Mean, Rows, Sum

_HOMES = {
    "api": ["load_config", "fit", "evaluate"],
    "engine.callback": ["Callback"],
    "engine.data": ["Batch", "Data", "Plan", "Split"],
    "engine.schedules": ["Schedule"],
    "engine.task": ["Outputs", "Phase", "Task"],
    "runner.report.run": ["Run", "load_run"],
    "utils.distributed": ["gather"],
    "utils.errors": ["Refused", "RunFailed"],
    "utils.logging.logger": ["Logger"],
    "utils.logging.media": ["Histogram", "Image", "Table", "Text"],
    "utils.metrics": ["Mean", "Rows", "Sum"],
}
__all__ = [name for names in _HOMES.values() for name in names]

kept_code.use_if_restarted()


def __getattr__(name: str) -> object:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
