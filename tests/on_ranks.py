"""Under torchrun: runs the calls in a JSON file, all in the same ranks, to save start-ups."""

import json
import os
import sys
from pathlib import Path

from instep import Refused, RunFailed, fit, load_config
from tests import ROOT, kit

if __name__ == "__main__":
    for name, call in json.loads(Path(sys.argv[1]).read_text()).items():
        notes = Path(f"{name}-notes").absolute()
        notes.mkdir(exist_ok=True)
        os.environ |= {"NOTES": str(notes), "FAULT": json.dumps(call.get("fault", {}))}
        overrides = [f"run_dir={name}", *call["overrides"]]
        try:
            run = fit(load_config(overrides, ROOT / "tests" / "conf"))
            kit.note("result", metrics=run.metrics)
        except (Refused, RunFailed, KeyboardInterrupt) as error:
            kit.note("result", error=str(error))
