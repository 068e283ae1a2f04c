"""The parts of scripts/benchmark.py. Importing this makes `instep` the code in this checkout."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

if "instep" not in sys.modules:
    runpy.run_path(str(ROOT / "src" / "bootstrap.py"))["adopt"]()
