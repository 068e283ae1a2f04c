"""The parts of scripts/benchmark.py. Importing this loads the package from this checkout."""

import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OURS = "instep"

if OURS not in sys.modules:
    runpy.run_path(str(ROOT / "src" / "bootstrap.py"))["adopt"]()
