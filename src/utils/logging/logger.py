"""One interface for every place that metrics go. Only rank 0 has any outputs."""

from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any

from .. import activity
from ..errors import first_line
from .console import warn
from .media import Media

Numbers = Mapping[str, float]


class Output:
    """A place that metrics go. Each one overrides what it has a use for."""

    def numbers(self, step: int, values: Numbers) -> None: ...

    def media(self, step: int, name: str, item: Media) -> None: ...

    def progress(self, step: int) -> None: ...

    def flush(self) -> None:
        """Called before a checkpoint is saved."""

    def close(self, summary: Mapping[str, Any]) -> None: ...

    def discard(self) -> None:
        """Called instead of `close`, after a failure."""


class Logger:
    """Writes to `own` outputs and to a tracker, whose failure must never end a run."""

    def __init__(self, own: Sequence[Output] = (), tracker: Callable[[], Output] | None = None):
        self._own, self._tracker = list(own), None
        if tracker is not None:
            try:
                self._tracker = tracker()
            except Exception as error:
                _give_up(error)

    def log(self, step: int, values: Mapping[str, float | Media]) -> None:
        numbers = {name: item for name, item in values.items() if not isinstance(item, Media)}
        if numbers:
            self._each(methodcaller("numbers", step, numbers))
        for name, item in values.items():
            if isinstance(item, Media):
                self._each(methodcaller("media", step, name, item))

    def progress(self, step: int) -> None:
        self._each(methodcaller("progress", step))

    def flush(self) -> None:
        self._each(methodcaller("flush"))

    def close(self, summary: Mapping[str, Any]) -> None:
        self._each(methodcaller("close", summary))
        self._own, self._tracker = [], None

    def _each(self, call: Callable[[Any], None]) -> None:
        for output in self._own:
            call(output)
        if self._tracker is not None:
            try:
                with activity.slow("logging"):
                    call(self._tracker)
            except Exception as error:
                failed, self._tracker = self._tracker, None
                _give_up(error)
                failed.discard()


def _give_up(error: Exception) -> None:
    cause = f"{type(error).__name__}: {first_line(error)}"
    warn(f"The tracker failed ({cause}). Training goes on, and metrics.jsonl has every value.")
