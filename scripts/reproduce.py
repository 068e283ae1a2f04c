"""Trains a run again in a new folder, from the code and the configs that it has kept.

The exit status is 0 if it comes out the same, 1 if it does not, and 2 if it cannot be tried.
"""

import argparse
import runpy
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "src" / "bootstrap.py"))["adopt"]()

from instep import extras
from instep.utils import signals
from instep.utils.errors import Interrupted, Refused, exit_status


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--steps", type=int, metavar="N", help="check only up to this step")
    parser.add_argument("--trust", action="store_true", help="run its code, even if not yours")
    parser.add_argument("--out", type=Path, help="the new folder; by default, one under runs/")
    given = parser.parse_args()
    try:
        command = extras.load("sweeps", "reproduce.py", "reproducing.command")
        with signals.listening():
            return 0 if command.reproduce(given.run, given.steps, given.trust, given.out) else 1
    except (Refused, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    except Interrupted as stop:
        return exit_status(stop)


if __name__ == "__main__":
    sys.exit(main())
