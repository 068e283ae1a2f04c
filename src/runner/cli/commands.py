"""What the two commands do with their arguments."""

import argparse
from pathlib import Path

from ..config.composing import Composer, parse
from ..jobs.request import Request
from ..launch import imports
from . import hints, prepare, sweep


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
    request = _training(arguments) if name == "train" else _evaluation(arguments)
    if request is not None:
        from ..launch.start import start

        start(request)


def _training(arguments: argparse.Namespace) -> Request | None:
    """A sweep makes and starts its own requests."""
    if arguments.submitted:
        with imports.heavy():
            return prepare.submitted(arguments.submitted)
    composer = Composer(arguments.config_dir, arguments.config_name)
    overrides = parse(arguments.overrides)
    if not arguments.check and sweep.is_wanted(composer, overrides, arguments.multirun):
        sweep.run(composer, overrides, hints.as_given())
        return None
    node = prepare.training_config(composer, overrides)
    kind = "check" if arguments.check else "train"
    resume = hints.to_resume(arguments.config_dir, node.launcher.get("node_rank") is not None)
    with imports.heavy():
        return prepare.make(kind, node, hints.as_given(), resume)


def _evaluation(arguments: argparse.Namespace) -> Request:
    composer, overrides = Composer(arguments.config_dir), parse(arguments.overrides)
    with imports.heavy():
        node = prepare.evaluation_config(composer, overrides)
        return prepare.make("eval", node, hints.as_given())
