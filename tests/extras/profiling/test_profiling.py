"""debug=profile."""

import json
from pathlib import Path

from tests.helpers import fit_tiny
from tests.runner.jobs.test_evaluating import pytestmark  # noqa: F401


def test_debug_profile_writes_a_trace_and_the_share_of_waiting(capsys):
    run = fit_tiny("run", "debug=profile")
    events = json.loads(Path("run/profile/rank-0.json").read_text())["traceEvents"]
    assert sum(event.get("name", "").startswith("ProfilerStep") for event in events) == 10
    assert "% of the training time was spent waiting for data" in capsys.readouterr().out
    assert 0 < run.summary["seconds"]["data"] < run.summary["seconds"]["training"]
