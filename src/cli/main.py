"""The commands. They turn every ending into a few lines and an exit status.

Imports wait until they are needed, so that `--help` and a misspelt key never wait for torch.
"""

import argparse
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import hydra

from ..jobs.request import Request
from ..launch.placement import Seat, exit_with_torchrun, find_seat
from ..utils import imports, signals
from ..utils.errors import Ending, Interrupted, as_ending, exit_status
from ..utils.logging.console import complain, console, flush_streams
from ..utils.project import ROOT
from . import hints, requests, sweep
from .composing import Composer, parse

HYDRA_FLAGS = ("--help", "--hydra-help", "--cfg", "--info", "--shell-completion")
SHORT_HYDRA_FLAGS = ("-h", "-c", "-i", "-sc")


def train() -> NoReturn:
    _main("train", _train)


def evaluate() -> NoReturn:
    _main("eval", _evaluate)


def _main(name: str, command: Callable[[argparse.Namespace], None]) -> NoReturn:
    if any(word.partition("=")[0] in HYDRA_FLAGS + SHORT_HYDRA_FLAGS for word in sys.argv[1:]):
        hydra.main(str(ROOT / "conf"), name, version_base="1.3")(lambda _: None)()
        sys.exit(0)
    seat = find_seat()
    if seat is not None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    exit_with_torchrun()
    status = 0
    with signals.listening():
        try:
            command(_arguments())
        except (Exception, KeyboardInterrupt) as error:
            status = _report(error, seat)
        flush_streams()
        if seat is not None or status not in (0, 2):
            os._exit(status)  # Python's own exit may wait for a dead peer or a silent server
    sys.exit(status)


def _report(error: BaseException, seat: Seat | None) -> int:
    """Shows the error once for each node at most, and returns the exit status."""
    signals.defer()
    # An import may turn an interrupt into an error of its own.
    number = 0 if isinstance(error, Ending) else signals.stop.number
    ending = Interrupted(number) if number else as_ending(error, "The set-up")
    if not console.ending_shown:
        if seat is not None and seat.local_rank > 0:
            time.sleep(5)  # the node's first rank says why, and must not be killed first
        elif not isinstance(ending, Interrupted):
            complain(f"Error: {ending}")
    return exit_status(ending)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn", default="train")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--submitted", type=Path, help=argparse.SUPPRESS)
    return parser.parse_intermixed_args()


def _train(arguments: argparse.Namespace) -> None:
    if arguments.submitted:
        with imports.heavy():
            request = requests.submitted(arguments.submitted)
        _start(request)
        return
    composer = Composer(arguments.config_dir, arguments.config_name)
    overrides = parse(arguments.overrides)
    if not arguments.check and sweep.is_wanted(composer, overrides, arguments.multirun):
        sweep.run(composer, overrides, hints.as_given())
        return
    with imports.heavy():
        node = requests.training_config(composer, overrides)
        kind = "check" if arguments.check else "train"
        resume = hints.to_resume(arguments.config_dir, node.launcher.get("node_rank") is not None)
        request = requests.make(kind, node, hints.as_given(), resume)
    _start(request)


def _evaluate(arguments: argparse.Namespace) -> None:
    with imports.heavy():
        composer, overrides = Composer(arguments.config_dir), parse(arguments.overrides)
        node = requests.evaluation_config(composer, overrides)
        request = requests.make("eval", node, hints.as_given())
    _start(request)


def _start(request: Request) -> None:
    from ..launch.start import start

    start(request)
