"""Runs the calls in a JSON file, all in the same ranks, to save start-ups.

Under torchrun it is a rank. Given a number of ranks too, it forks them through torch's launcher.
"""

import json
import os
import sys
from pathlib import Path

from instep import Refused, RunFailed, fit, load_config
from instep.utils import imports
from tests import ROOT

with imports.heavy():
    import torch._dynamo  # noqa: F401  (every rank would import it)
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    from tests import kit


def make_calls():
    for name, call in json.loads(Path(sys.argv[1]).read_text()).items():
        notes = Path(f"{name}-notes").absolute()
        notes.mkdir(exist_ok=True)
        os.environ.update(NOTES=str(notes), FAULT=json.dumps(call.get("fault", {})))
        overrides = [f"run_dir={name}", *call["overrides"]]
        try:
            run = fit(load_config(overrides, ROOT / "tests" / "conf"))
            kit.note("result", metrics=run.metrics)
        except (Refused, RunFailed, KeyboardInterrupt) as error:
            kit.note("result", error=str(error))


if __name__ == "__main__" and sys.argv[2:]:
    here = {"rdzv_backend": "c10d", "rdzv_endpoint": "127.0.0.1:0", "local_addr": "127.0.0.1"}
    options = {"run_id": "test", "max_restarts": 0, "start_method": "fork"}
    elastic_launch(LaunchConfig(1, 1, int(sys.argv[2]), **here, **options), make_calls)()
elif __name__ == "__main__":
    make_calls()
