"""The process in which torch's launcher runs. `local.py` starts it, and they share an exchange.

Apart from the caller, the launcher cannot touch its signal handlers or run its script again, and
it does not matter whether the caller has used CUDA.
"""

import faulthandler
import logging
import os
import signal
import sys
import time
from typing import NoReturn

from ... import kept_code
from ...utils import host, signals
from ...utils.errors import Failure, RunFailed, as_failure, exit_status, first_line, pack
from ..jobs.request import Request
from . import process
from .exchange import Exchange
from .rank_info import find_rank_info


def variables(several_ranks: bool) -> dict[str, str]:
    """The agent's and the ranks' environment variables, unless the user has set them."""
    quiet = {"TORCH_CPP_LOG_LEVEL": "ERROR"}  # or each lost connection prints a C++ stack
    return quiet | {"OMP_NUM_THREADS": "1"} if several_ranks else quiet


def import_launcher() -> None:
    """Imports once what every forked rank would import."""
    with process.heavy_import("torch._dynamo"):
        import torch.distributed.launcher.api  # noqa: F401

        from ...utils import torch_private
        from ..jobs import train_job  # noqa: F401
        from . import rank  # noqa: F401

        torch_private.import_for_optimizers()


def main(paths: dict[str, str], parent: int) -> NoReturn:
    exchange = Exchange(paths)
    (order,) = exchange.read("order")
    signals.exit_with_parent(parent, whole_group=True)
    for number in signals.handled():
        signal.signal(number, lambda number, _: exchange.post("stop", number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.STOP_SIGNALS)  # the fork server blocks them
    sys.path[:] = order["path"]
    kept_code.use_if_restarted()  # if the fork server has started this process

    import_launcher()
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    for name in ("torch.distributed.elastic", "torch.multiprocessing.spawn"):
        logging.getLogger(name).setLevel(logging.CRITICAL)  # the ranks report their own errors
    config = LaunchConfig(
        **order["launch"],
        run_id="job",
        max_restarts=0,
        signals_to_handle="SIGQUIT",  # the launcher would give the ranks only 30 s to save
        logs_specs=DefaultLogsSpecs(log_dir=os.devnull),
    )
    death = None
    try:
        elastic_launch(config, _run_rank)(exchange, os.getpid())
    except ChildFailedError as error:
        dead, child = error.get_first_failure()
        how = child.signal_name() if child.exitcode < 0 else f"exit status {child.exitcode}"
        death = f"Rank {dead} died with no Python error ({how})."
    except RuntimeError as error:
        cause = first_line(error)
        death = (
            f"The rendezvous of the nodes failed at {config.rdzv_endpoint}: {cause}\n"
            "Start the same command on every node, each with its own launcher.node_rank, and check "
            "any firewall."
        )
    if death:
        exchange.post("death", pack(RunFailed(death)))
    os._exit(0)


def _run_rank(exchange: Exchange, agent: int) -> None:
    from ...utils import torch_private

    if host.is_linux():
        torch_private.be_killed_with_parent()
    signals.exit_with_parent(agent)
    faulthandler.enable()  # a crash in C code leaves a stack
    with process.heavy_import():
        from . import rank

    def report(failure: Failure, _arose_here: bool) -> None:
        exchange.post("failure", pack(failure))

    def launchers_signal() -> int:
        """The watchdog asks at every beat. So the command learns that it has someone to tell."""
        if stops := exchange.read("stop"):
            exchange.post("alive")
        elif not exchange.read("started"):
            exchange.post("started")
        return stops[0] if stops else 0

    request = Request.from_json(exchange.read("order")[0]["request"])
    with signals.listening():
        try:
            _wait_for_the_other_ranks(exchange)
            result = rank.run(request, find_rank_info(), report, launchers_signal)
        except BaseException as error:
            failure = as_failure(error, f"Rank {os.environ['RANK']}, at start-up,")
            report(failure, True)  # only the first report counts
            process.exit_at_once(exit_status(failure))
        exchange.post("result", result)
        process.tidy_up()


def _wait_for_the_other_ranks(exchange: Exchange) -> None:
    """No rank may connect to the agent's store while the agent is still forking.

    The store's thread looks up the name of each client. A rank that is forked at that moment
    inherits the resolver's lock, and waits for it for ever.
    """
    exchange.post("forked")
    with signals.interruptible():
        while len(exchange.read("forked")) < int(os.environ["LOCAL_WORLD_SIZE"]):
            time.sleep(0.005)
