"""The commands' entry. It turns every failure into a few lines and an exit status.

In `cli/`, what needs torch is imported late, so that `--help` and a misspelt key never wait for it.
"""

import os
import sys
import time
from typing import Any, NoReturn

from ...utils import signals
from ...utils.errors import Failure, Interrupted, as_failure, exit_status
from ...utils.logging.console import complain, console, flush_streams
from ...utils.project import ROOT
from ..launch import process
from ..launch.rank_info import RankInfo, exit_with_torchrun, find_rank_info

HYDRA_FLAGS = ("--help", "--hydra-help", "--cfg", "--info", "--shell-completion")
SHORT_HYDRA_FLAGS = ("-h", "-c", "-i", "-sc")


def train() -> NoReturn:
    _main("train")


def evaluate() -> NoReturn:
    _main("eval")


def _main(name: str) -> NoReturn:
    if any(word.partition("=")[0] in HYDRA_FLAGS + SHORT_HYDRA_FLAGS for word in sys.argv[1:]):
        _let_hydra_answer(name)
    rank_info = find_rank_info()
    if rank_info is not None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
        console.muted = rank_info.rank > 0
    exit_with_torchrun()
    status = 0
    with signals.listening():
        try:
            with signals.interruptible():
                from . import commands  # takes a moment, so signals are handled first

            commands.run(name)
        except (Exception, KeyboardInterrupt) as error:
            status = _report(error, rank_info)
        flush_streams()
        if rank_info is not None or status not in (0, 2):
            process.exit_at_once(status)
    sys.exit(status)


def _let_hydra_answer(name: str) -> NoReturn:
    import hydra
    from hydra.core.plugins import Plugins
    from hydra.plugins.search_path_plugin import SearchPathPlugin

    from ..config.composing import add_extras
    from ..config.hydra_private import VERSION_BASE

    class Extras(SearchPathPlugin):
        def manipulate_search_path(self, search_path: Any) -> None:
            add_extras(search_path)

    Plugins.instance().register(Extras)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # or it prints a traceback itself
    try:
        hydra.main(str(ROOT / "conf"), name, **VERSION_BASE)(lambda _: None)()
    except Exception as error:
        complain(f"Error: {error}")
        sys.exit(2)
    sys.exit(0)


def _report(error: BaseException, rank_info: RankInfo | None) -> int:
    """Shows the error once for each node at most, and returns the exit status."""
    # An import may turn an interrupt into an error of its own.
    number = 0 if isinstance(error, Failure) else signals.stop.number
    failure = Interrupted(number) if number else as_failure(error, "The set-up")
    if not console.failure_shown:
        if rank_info is not None and rank_info.local_rank > 0:
            time.sleep(5)  # the node's first rank says why, and must not be killed first
        elif not isinstance(failure, Interrupted):
            complain(f"Error: {failure}")
    return exit_status(failure)
