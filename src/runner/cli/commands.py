"""What the two commands do with their arguments."""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from ...kept_code import ASKS_FOR_RESTART
from ...utils import signals
from ...utils.errors import Refused
from ...utils.logging.console import muted
from ..config import checks
from ..config.composing import Composer, given, parse
from ..jobs.request import Request
from ..launch import imports, naming, restarts, snapshot
from ..launch.fork_server import ForkServer
from . import hints, multirun, preparing

CHECK_TIMEOUT = "2m"  # a check that hangs should say so soon


def run(name: str) -> None:
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--config-dir", "-cd")
    if name == "train":
        parser.add_argument("--multirun", "-m", action="store_true")
        parser.add_argument("--config-name", "-cn", default="train")
        parser.add_argument("--check", action="store_true")
        parser.add_argument("--submitted", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_intermixed_args()
    if ASKS_FOR_RESTART in os.environ:
        sys.exit(0 if _may_restart(arguments) else 1)
    with ForkServer() as server:
        if name == "eval":
            request = _evaluation(arguments, server)
        elif arguments.submitted:
            with signals.interruptible(), imports.heavy():
                request = preparing.submitted(arguments.submitted)
        else:
            composer = Composer(arguments.config_dir, arguments.config_name)
            overrides = parse(arguments.overrides)
            if not arguments.check and multirun.is_wanted(composer, overrides, arguments.multirun):
                multirun.run(composer, overrides, hints.as_given(), server)
                return
            node = preparing.training_config(composer, overrides)
            if arguments.check and given(overrides, "trainer.timeout") is None:
                node.trainer.timeout = CHECK_TIMEOUT
            request = _training(arguments, node, server)
        from ..launch.start import start

        start(request, server)


def _training(arguments: argparse.Namespace, node: DictConfig, server: ForkServer) -> Request:
    with signals.interruptible():
        job = naming.recall_first_start(node)
        config = checks.checked(node)
        preparing.warn_of_ignored_keys(config)
        imports.use_one_thread_for_slices(config)
        server.start_if_useful(config)
        kind = "check" if arguments.check else "train"
        has_node_rank = config["launcher"].get("node_rank") is not None
        resume = hints.to_resume(arguments.config_dir, has_node_rank)
        with imports.heavy():
            request = preparing.request(kind, config, hints.as_given(), resume, job)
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
                config, trains = checks.checked(node), not arguments.check
    except Refused:
        return False
    return trains and restarts.answer_job_script(
        config, config["run_dir"] or naming.folder_for_training()
    )


def _evaluation(arguments: argparse.Namespace, server: ForkServer) -> Request:
    composer, overrides = Composer(arguments.config_dir), parse(arguments.overrides)
    with signals.interruptible():
        with imports.heavy():
            config = checks.checked(preparing.evaluation_config(composer, overrides))
        server.start_if_useful(config)
        return preparing.request("eval", config, hints.as_given())
