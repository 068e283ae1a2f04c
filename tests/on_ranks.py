"""Runs the calls in a JSON file, all in the same ranks, to save start-ups.

Under torchrun it is a rank. Given a number of ranks too, it forks them through torch's launcher.
"""

import json
import multiprocessing
import os
import sys
from pathlib import Path

from instep import Refused, RunFailed, fit, load_config
from instep.runner.launch import process
from instep.runner.report import curves
from instep.utils import host
from tests import ROOT

with process.heavy_import():
    import torch._dynamo  # noqa: F401  (every rank would import it)
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from tests import kit


def make_calls(calls, configs, all_forked=None, is_sharing=False):
    if all_forked:
        all_forked.wait()  # runner/launch/agent.py says why
    if is_sharing:  # two ranks may use one GPU only if they pass for two nodes
        nodes = {"GROUP_WORLD_SIZE": os.environ["WORLD_SIZE"], "NCCL_HOSTID": os.environ["RANK"]}
        os.environ.update(nodes, LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_SOCKET_IFNAME="lo")
    curves.draw_run = lambda folder: None  # it takes a fifth of a tiny run
    for (name, call), config in zip(calls.items(), configs, strict=True):
        notes = Path(f"{name}-notes").absolute()
        notes.mkdir(exist_ok=True)
        os.environ.update(NOTES=str(notes), FAULT=json.dumps(call.get("fault", {})))
        try:
            run = fit(config)
            kit.note("result", metrics=run.metrics)
        except (Refused, RunFailed, KeyboardInterrupt) as error:
            kit.note("result", error=str(error))


def main(file, ranks=None, is_sharing=False):
    calls, conf = json.loads(Path(file).read_text()), ROOT / "tests" / "conf"
    configs = [load_config([f"run_dir={k}", *c["overrides"]], conf) for k, c in calls.items()]
    if ranks is None:
        return make_calls(calls, configs)
    here = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    method = "fork" if host.is_linux() else "spawn"
    options = {"run_id": "test", "max_restarts": 0, "start_method": method}
    launch = elastic_launch(LaunchConfig(1, 1, int(ranks), **here, **options), make_calls)
    launch(calls, configs, multiprocessing.get_context(method).Barrier(int(ranks)), is_sharing)


if __name__ == "__main__":
    main(*sys.argv[1:])
