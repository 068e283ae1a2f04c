"""What the two commands do with their arguments."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from ... import extras
from ...kept_code import ASKS_FOR_RESTART
from ...utils import signals
from ...utils.errors import Refused
from ...utils.logging.console import muted
from ..config import checks
from ..config.composing import Composer, given, parse
from ..jobs.request import Request
from ..launch import naming, process, restarts, snapshot
from ..launch.fork_server import ForkServer
from . import hints, preparing


def run(name: str) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config-dir", "-cd")
    if name == "train":
        parser.add_argument("--config-name", "-cn", default="train")
        for flags in extras.COMMANDS:
            parser.add_argument(*flags, action="store_true")
        parser.add_argument("--submitted", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if ASKS_FOR_RESTART in os.environ:
        sys.exit(0 if _may_restart(arguments) else 1)
    with ForkServer() as server:
        if name == "eval":
            request = _evaluation(arguments, server)
        elif arguments.submitted:
            with signals.interruptible(), process.heavy_import():
                request = preparing.submitted(arguments.submitted)
        else:
            composer = Composer(arguments.config_dir, arguments.config_name)
            overrides = parse(arguments.overrides)
            if given(overrides, "resume") is None and not _command(arguments):
                arguments.multirun = composer.asks_for_multirun(overrides)
            if command := _command(arguments):
                extras.load(*command, module="command").run(composer, overrides, server)
                return
            request = _training(arguments, preparing.training_config(composer, overrides), server)
        from ..launch.start import start

        start(request, server)


def _command(arguments: argparse.Namespace) -> tuple[str, str] | None:
    """The extra that runs in place of training, and the flag that asks for it."""
    asked = (
        (name, flags) for flags, name in extras.COMMANDS.items() if vars(arguments)[flags[0][2:]]
    )
    return next(((name, flags[-1]) for name, flags in asked), None)


def _training(arguments: argparse.Namespace, node: DictConfig, server: ForkServer) -> Request:
    with signals.interruptible():
        job = naming.recall_first_start(node)
        config = checks.checked(node)
        preparing.warn_of_ignored_keys(config)
        os.environ.update(extras.variables(config))  # before torch is imported
        server.start_if_useful(config)
        has_node_rank = config["launcher"].get("node_rank") is not None
        resume = hints.to_resume(arguments.config_dir, has_node_rank)
        with process.heavy_import():
            request = preparing.request("train", config, hints.as_given(), resume, job)
        return replace(request, config_dir=arguments.config_dir)


def _may_restart(arguments: argparse.Namespace) -> bool:
    """Finds the run that the same arguments have just failed in. Its ranks have said why."""
    try:
        with muted():
            if arguments.submitted:
                request = snapshot.queued_request(arguments.submitted)
                config, trains = request.config, request.kind == "train"
            else:
                composer = Composer(arguments.config_dir, arguments.config_name)
                node = preparing.training_config(composer, parse(arguments.overrides))
                naming.recall_first_start(node)
                config, trains = checks.checked(node), not _command(arguments)
    except Refused:
        return False
    return trains and restarts.answer_job_script(
        config, config["run_dir"] or naming.folder_for_training()
    )


def _evaluation(arguments: argparse.Namespace, server: ForkServer) -> Request:
    composer, overrides = Composer(arguments.config_dir), parse(arguments.overrides)
    with signals.interruptible():
        with process.heavy_import():
            config = checks.checked(preparing.evaluation_config(composer, overrides))
        server.start_if_useful(config)
        return preparing.request("eval", config, hints.as_given())
