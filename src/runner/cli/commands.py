"""What the two commands do with their arguments."""

import argparse
from pathlib import Path

from omegaconf import DictConfig

from ...utils import signals
from ..config import checks
from ..config.composing import Composer, parse
from ..jobs.request import Request
from ..launch import imports
from ..launch.fork_server import ForkServer
from . import hints, multirun, preparing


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
            request = _training(arguments, preparing.training_config(composer, overrides), server)
        from ..launch.start import start

        start(request, server)


def _training(arguments: argparse.Namespace, node: DictConfig, server: ForkServer) -> Request:
    with signals.interruptible():
        config = checks.checked(node)
        server.start_if_useful(config)
        kind = "check" if arguments.check else "train"
        has_node_rank = config["launcher"].get("node_rank") is not None
        resume = hints.to_resume(arguments.config_dir, has_node_rank)
        with imports.heavy():
            return preparing.request(kind, config, hints.as_given(), resume)


def _evaluation(arguments: argparse.Namespace, server: ForkServer) -> Request:
    composer, overrides = Composer(arguments.config_dir), parse(arguments.overrides)
    with signals.interruptible():
        with imports.heavy():
            config = checks.checked(preparing.evaluation_config(composer, overrides))
        server.start_if_useful(config)
        return preparing.request("eval", config, hints.as_given())
