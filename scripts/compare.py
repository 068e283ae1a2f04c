"""Prints the settings in which runs differ, with their scores, and saves their learning curves."""

import argparse
import math
import runpy
import shutil
import sys
from pathlib import Path

runpy.run_path(str(Path(__file__).resolve().parents[1] / "src" / "bootstrap.py"))["adopt"]()

from instep import extras
from instep.utils.errors import Refused


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_OR_SWEEP")
    parser.add_argument("--out", type=Path, default=Path("compare.png"), help="the picture's file")
    arguments = parser.parse_args()
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    try:
        comparison = extras.load("sweeps", "compare.py", "comparison")
        print(comparison.compare(arguments.runs, arguments.out, width))
    except (Refused, OSError) as error:
        parser.exit(2, f"Error: {error}\n")
    print(f"\nThe curves are in {arguments.out}")


if __name__ == "__main__":
    main()
