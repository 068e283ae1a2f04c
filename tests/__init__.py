"""Importing this loads the package from this checkout, whatever else is installed."""

import os
import runpy
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

if "pytest" in sys.modules:
    sys.modules["pytest"].register_assert_rewrite("tests.helpers", "tests.cookbook")
if "instep" not in sys.modules:
    runpy.run_path(str(ROOT / "src" / "bootstrap.py"))["adopt"]()
if os.environ.get("SPARE_DEVICE"):
    from tests.spare import device

    device.register(like_a_laptop=os.environ["SPARE_DEVICE"] == "laptop")
