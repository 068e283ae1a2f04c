"""One interface for every place that metrics go. Only rank 0 has any loggers."""

from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from traceback import extract_tb
from typing import Any

from .. import activity
from ..distributed import as_one_process
from ..errors import Refused, first_line, own_frames
from .console import warn
from .media import Media

Numbers = Mapping[str, float]


class Logger:
    """An experiment tracker of your own. Name it in `logger._target_`; rank 0 builds it.

    Constructor arguments named `run_dir`, `run_id`, `config` and `first_step` are filled in. If a
    method raises, training goes on without the logger, after a warning.
    """

    def log(self, step: int, values: Mapping[str, float | Media]) -> None:
        """Gets a step's numbers and media by name. A step may come in several calls."""

    def close(self, summary: Mapping[str, Any]) -> None:
        """Gets the content of summary.json, test scores included, when a launch ends."""


class BuiltInLogger(Logger):
    """A logger that ships with the project. Each one overrides what it has a use for."""

    def log(self, step: int, values: Mapping[str, float | Media]) -> None:
        numbers = {name: item for name, item in values.items() if not isinstance(item, Media)}
        if numbers:
            self.log_numbers(step, numbers)
        for name, item in values.items():
            if isinstance(item, Media):
                self.log_media(step, name, item)

    def log_numbers(self, step: int, values: Numbers) -> None: ...

    def log_media(self, step: int, name: str, item: Media) -> None: ...

    def log_speed(self, step: int, values: Mapping[str, Any]) -> None:
        """Timings and memory. They differ from run to run, so they are kept apart."""

    def progress(self, step: int) -> None:
        """Called about once a second, while the GPU is busy."""

    def flush(self) -> None:
        """Called before a checkpoint is saved."""

    def discard(self) -> None:
        """Called instead of `close`, after this logger has failed."""


class Loggers:
    """Writes to the run's `own` loggers, and to a tracker whose failure must never end the run."""

    def __init__(
        self, own: Sequence[BuiltInLogger] = (), tracker: Callable[[], Logger] | None = None
    ) -> None:
        self._own, self._tracker = list(own), None
        if tracker is not None:
            try:
                with as_one_process():
                    self._tracker = tracker()
            except Refused:  # a mistake in the config
                raise
            except Exception as error:
                _warn_of(error)

    def log(self, step: int, values: Mapping[str, float | Media]) -> None:
        if values:
            self._call("log", step, dict(values))

    def log_speed(self, step: int, values: Mapping[str, Any]) -> None:
        self._call("log_speed", step, values)

    def progress(self, step: int) -> None:
        self._call("progress", step)

    def flush(self) -> None:
        self._call("flush")

    def close(self, summary: Mapping[str, Any]) -> None:
        self._call("close", summary)
        self._own, self._tracker = [], None

    def _call(self, method: str, *arguments: Any) -> None:
        if not (self._own or self._tracker):
            return
        call = methodcaller(method, *arguments)
        with activity.timed("logging"):
            for logger in self._own:
                call(logger)
        tracker = self._tracker
        # A user's logger may have a `flush` of its own, which is not ours to call.
        if tracker is None or not (method in vars(Logger) or isinstance(tracker, BuiltInLogger)):
            return
        try:
            with activity.slow("logging"), activity.timed("logging"), as_one_process():
                call(tracker)
        except Exception as error:
            self._tracker = None
            _warn_of(error)
            if isinstance(tracker, BuiltInLogger):
                tracker.discard()


def speed_as_metrics(values: Mapping[str, Any]) -> dict[str, Any]:
    return {f"speed/{name}": value for name, value in values.items()}


def _warn_of(error: Exception) -> None:
    cause = f"{type(error).__name__}: {first_line(error)}"
    frames = own_frames(extract_tb(error.__traceback__), fallback=0)
    notice = f"The logger failed ({cause}). Training goes on, and metrics.jsonl has every value."
    warn(f"{notice}\n{frames}".rstrip())
