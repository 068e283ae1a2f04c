"""Trains one part of a run with that run's own code: `python -P replay.py CODE < CONFIG`.

That code may be older than this file, so this asks little more of it than its public names.
"""

import os
import pickle
import runpy
import signal
import sys
from importlib import import_module
from pathlib import Path

from omegaconf import OmegaConf


def main() -> int:
    package = runpy.run_path(f"{sys.argv[1]}/src/bootstrap.py")["adopt"]()
    sys.path[:0] = [f"{sys.argv[1]}/modules"]
    sys.path += [str(Path.cwd())]
    import_module(f"{package}.utils.signals").exit_with_parent(os.getppid())
    project, config = sys.modules[package], OmegaConf.create(pickle.load(sys.stdin.buffer))
    try:
        project.fit(config)
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "number", signal.SIGINT)
    except (project.Refused, project.RunFailed) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
