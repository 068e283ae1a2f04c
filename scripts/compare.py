"""Compares runs: each setting's mean over seeds, its difference from a baseline, and its curves.

With no option, it also lists every run. The runs may be live, or have been killed.
"""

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
    again: dict = {"action": "append", "default": []}
    parser.add_argument("--metric", help="such as test/accuracy; may be repeated", **again)
    parser.add_argument("--baseline", metavar="KEY=VALUE", help="may be repeated", **again)
    parser.add_argument(
        "--best-over", metavar="KEY", help="keep only its best value, by validation", **again
    )
    parser.add_argument("--table", type=Path, metavar="FILE", help="a .csv, .md or .tex to write")
    parser.add_argument("--out", type=Path, default=Path("compare.png"), help="the picture's file")
    parser.add_argument("--diff", action="store_true", help="show how two runs differ")
    given = parser.parse_intermixed_args()
    if given.diff and (given.metric or given.baseline or given.best_over or given.table):
        parser.error("--diff makes no table. Leave the other options out.")
    width = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    try:
        command = extras.load("sweeps", "compare.py", "comparing.command")
        if given.diff:
            command.diff(given.runs)
        else:
            table = given.metric, given.baseline, given.best_over, given.table
            command.compare(given.runs, given.out, width, *table)
    except (Refused, OSError) as error:
        parser.exit(2, f"Error: {error}\n")


if __name__ == "__main__":
    main()
