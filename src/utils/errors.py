"""The three ways in which a job can fail, and how an exception is shown to the user."""

import difflib
import errno
import signal
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from .project import MACHINERY, SOURCE, edited_files, is_of_a_library

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Refused(Exception):
    """Bad input. The message names the cause and the fix; nothing was changed."""


class RunFailed(Exception):
    """A run broke. `details` is the long form that goes to the run folder."""

    def __init__(self, message: str, details: str = "") -> None:
        super().__init__(message)
        self.details = details


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. `details` says why it could not save first."""

    def __init__(self, number: int, details: str = "") -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}. {details}".rstrip())
        self.number, self.details = number, details


Failure = Refused | RunFailed | Interrupted


def exit_status(failure: Failure) -> int:
    if isinstance(failure, Interrupted):
        return 128 + failure.number
    return 2 if isinstance(failure, Refused) else 1


def pack(failure: Failure) -> dict:
    """A failure as JSON, for its way to another process."""
    details = getattr(failure, "details", "")
    return {"status": exit_status(failure), "message": str(failure), "details": details}


def unpack(packed: dict) -> Failure:
    if packed["status"] > 128:
        return Interrupted(packed["status"] - 128, packed["details"])
    if packed["status"] == 2:
        return Refused(packed["message"])
    return RunFailed(packed["message"], packed["details"])


def as_failure(error: BaseException, where: str) -> Failure:
    """Turns any exception into a failure that shows the user's own frames."""
    if isinstance(error, Failure):
        return error
    if isinstance(error, KeyboardInterrupt):
        return Interrupted(signal.SIGINT)
    frames = own_frames(traceback.extract_tb(error.__traceback__))
    message = "".join(traceback.format_exception_only(error)).rstrip()
    details = "".join(traceback.format_exception(error))
    if isinstance(error, OSError) and error.errno in _NO_ROOM:
        advice = "Make room on that disk, then give the same command again."
        return RunFailed(f"{where} could not write a file:\n{message}\n{advice}", details)
    return RunFailed(f"{where} failed:\n{frames}{message}", details)


def own_frames(stack: Iterable[traceback.FrameSummary], fallback: int = 3) -> str:
    """The frames in code that the user has written or edited, or else the `fallback` innermost.

    git may not know of an edit, so the engine's last few frames below those are shown too.
    """
    frames = list(stack)
    own = [place for place, frame in enumerate(frames) if _is_the_users(Path(frame.filename))]
    below = frames[max(own, default=-1) + 1 :]
    of_engine = [frame for frame in below if Path(frame.filename).is_relative_to(SOURCE / "engine")]
    shown = [frames[place] for place in own] + of_engine[-3:]
    return "".join(traceback.format_list(shown or frames[max(len(frames) - fallback, 0) :]))


def _is_the_users(file: Path) -> bool:
    if file.is_relative_to(SOURCE):
        is_machinery = file.relative_to(SOURCE).parts[0].removesuffix(".py") in MACHINERY
        return not is_machinery or file in edited_files()
    return not (is_of_a_library(file) or file.name.startswith("<frozen"))


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]


def first_few(items: Sequence[str], limit: int = 10) -> str:
    """An indented list, to follow a colon."""
    rest = [f"and {len(items) - limit} more"] if len(items) > limit else []
    return "".join(f"\n  {item}" for item in [*items[:limit], *rest])


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """A sentence that names the nearest option, or nothing."""
    lowered = {option.lower(): option for option in sorted(options, reverse=True)}
    nearest = difflib.get_close_matches(word.lower(), lowered, n=1, cutoff=0.55)
    return f" Did you mean {lowered[nearest[0]]}?" if nearest else ""
