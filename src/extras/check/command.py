"""Starts the check on the ranks that the same command would train on."""

from collections.abc import Sequence
from pathlib import Path

from hydra.core.override_parser.types import Override

from ...runner.cli import hints, preparing
from ...runner.config import checks
from ...runner.config.composing import Composer, given
from ...runner.jobs.request import Request
from ...runner.launch import naming, process
from ...runner.launch.fork_server import ForkServer
from ...utils import signals
from .. import KEYS

TIMEOUT = "2m"  # a check that hangs should say so soon


def run(composer: Composer, overrides: Sequence[Override], server: ForkServer) -> None:
    node = preparing.training_config(composer, overrides)
    if given(overrides, "trainer.timeout") is None:
        node.trainer.timeout = TIMEOUT
    with signals.interruptible():
        whole = checks.checked(node)
        server.start_if_useful(whole)
        own = naming.new_folder("_check")  # inside run_dir, if there is one
        config = {
            # It tests the machines, and so leaves the other extras out.
            "trainer": {k: v for k, v in whole["trainer"].items() if f"trainer.{k}" not in KEYS},
            "launcher": whole["launcher"],
            "run_dir": str(Path(whole["run_dir"] or own.parent, own.name)),
        }
        with process.heavy_import():
            from ...runner.launch.start import prepare, start

        request = prepare(Request("check", config, "extras.check.job.CheckJob", hints.as_given()))
    start(request, server)
