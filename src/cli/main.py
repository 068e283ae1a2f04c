"""The commands. They turn every ending into a few lines and an exit status."""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ..launch.placement import exit_with_torchrun, find_seat
from ..utils import signals
from ..utils.errors import Ending, Interrupted, as_ending, exit_status
from ..utils.logging.console import complain, flush_streams
from ..utils.project import ROOT

if TYPE_CHECKING:
    from omegaconf import DictConfig

HYDRA_FLAGS = (
    "--help",
    "-h",
    "--hydra-help",
    "--cfg",
    "-c",
    "--info",
    "-i",
    "--shell-completion",
    "-sc",
)


def train() -> NoReturn:
    _main("train", _train)


def evaluate() -> NoReturn:
    _main("eval", _evaluate)


def _main(name: str, command: Callable[[argparse.Namespace], None]) -> NoReturn:
    if any(word.partition("=")[0] in HYDRA_FLAGS for word in sys.argv[1:]):
        _let_hydra_answer(name)
    seat = find_seat()
    if seat is not None:
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    exit_with_torchrun()
    status = 0
    with signals.listening():
        try:
            command(_arguments())
        except (Exception, KeyboardInterrupt) as error:
            signals.defer()
            # An import may turn an interrupt into an error of its own.
            number = 0 if isinstance(error, Ending) else signals.stop.number
            ending = Interrupted(number) if number else as_ending(error, "The set-up")
            status = exit_status(ending)
            if seat is not None and seat.local_rank > 0 and not hasattr(ending, "shown"):
                time.sleep(5)  # the node's first rank says why, and must not be killed first
            elif not (hasattr(ending, "shown") or isinstance(ending, Interrupted)):
                complain(f"Error: {ending}")
        flush_streams()
        if seat is not None or status not in (0, 2):
            os._exit(status)  # Python's own exit may wait for a dead peer or a silent server
    sys.exit(status)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn", default="train")
    parser.add_argument("--check", action="store_true")
    parser.add_argument("--submitted", type=Path, help=argparse.SUPPRESS)
    return parser.parse_intermixed_args()


def _let_hydra_answer(name: str) -> NoReturn:
    import hydra

    from .. import config  # noqa: F401  (registers ${pkg:...})

    hydra.main(str(ROOT / "conf"), name, version_base="1.3")(lambda _: None)()
    sys.exit(0)


def _train(arguments: argparse.Namespace) -> None:
    from . import requests, sweep
    from .composing import Composer, parse

    if arguments.submitted:
        from ..launch import slurm
        from ..launch.start import prepare, start

        start(prepare(slurm.submitted(arguments.submitted)))
        return
    composer, overrides = (
        Composer(arguments.config_dir, arguments.config_name),
        parse(arguments.overrides),
    )
    command = shlex.join([*_program(), *sys.argv[1:]])
    if not arguments.check and sweep.is_wanted(composer, overrides, arguments.multirun):
        sweep.run(composer, overrides, command)
        return
    node = requests.training_config(composer, overrides)
    kind = "check" if arguments.check else "train"
    request = requests.make(kind, node, command, _resume_command(arguments.config_dir, node))
    from ..launch.start import start

    start(request)


def _evaluate(arguments: argparse.Namespace) -> None:
    from . import requests
    from .composing import Composer, parse

    node = requests.evaluation_config(Composer(arguments.config_dir), parse(arguments.overrides))
    request = requests.make("eval", node, shlex.join([*_program(), *sys.argv[1:]]))
    from ..launch.start import start

    start(request)


def _program() -> list[str]:
    return ["python", sys.argv[0]] if sys.argv[0].endswith(".py") else [Path(sys.argv[0]).name]


def _resume_command(config_dir: str | None, config: "DictConfig") -> str:
    program, seat = _program(), find_seat()
    if seat is not None and seat.by_srun:
        shape = [f"--gpus-per-node={seat.local_size}"]
        if not int(os.environ.get("SLURM_GPUS_ON_NODE", 0)):
            shape = ["--gpus-per-node=0", f"--ntasks-per-node={seat.local_size}"]
        program = ["sbatch", f"--nodes={seat.nodes}", *shape, "slurm/multinode.sh"]
    own = ["--config-dir", config_dir] if config_dir else []
    spread = seat is not None and seat.nodes > 1 and not seat.by_srun
    note = "  # on every node, under torchrun as before" * spread
    if config.launcher.get("node_rank") is not None:
        note = " launcher.node_rank=N  # on every node, with its own N"
    return f"{shlex.join([*program, *own])} resume={{}}{note}"
