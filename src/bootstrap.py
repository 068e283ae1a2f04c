"""Makes this folder the package, so that a script here runs the code beside it.

People keep several checkouts, and SLURM jobs run from snapshots: an installed copy must not win.
Run as a script, this file is the process that starts the ranks.
"""

import importlib.util
import json
import sys
from pathlib import Path

PACKAGE = "instep"


def adopt() -> str:
    """Imports this folder as the package, and returns the package's name."""
    here = Path(__file__).resolve().parent
    # Left on the path, `data`, `utils` and the rest would shadow other people's modules.
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here]
    spec = importlib.util.spec_from_file_location(PACKAGE, here / "__init__.py")
    assert spec and spec.loader
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[PACKAGE])
    return PACKAGE


if __name__ == "__mp_main__":  # a spawned rank
    adopt()
elif __name__ == "__main__":
    agent = importlib.import_module(f"{adopt()}.runner.launch.agent")
    agent.main(json.loads(sys.argv[1]), int(sys.argv[2]))
