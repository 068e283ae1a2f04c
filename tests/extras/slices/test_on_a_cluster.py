"""Slices on a real SLURM, whose nodes come and go."""

import json
from pathlib import Path

import pytest

from tests.helpers import assert_same_run, fit_tiny, read_notes, summary, wait_for
from tests.runner.launch.test_slurm import (
    DAWDLE,
    TWO_NODES,
    ask,
    cluster,  # noqa: F401
    ended,
    facts,
    logs,
    project,  # noqa: F401
    pytestmark,  # noqa: F401
    sbatch,
)


@pytest.mark.lengthy
def test_a_job_with_slices_loses_a_node_gets_it_back_and_ends_with_the_same_hash(inject):
    whole = fit_tiny("whole", "trainer.slices=4")
    notes = inject(**DAWDLE | {"seconds": 0.2})
    job = sbatch("--nodes=1-2", *TWO_NODES, "trainer.slices=4")

    def trains_with(processes):
        seen = lambda: {note["pid"] for note in read_notes(notes, "dawdling")}  # noqa: E731
        wait_for(lambda: len(seen()) == processes, explain=logs)

    trains_with(2)
    try:
        ask("scontrol", "update", "nodename=n1", "state=down", "reason=test")
        trains_with(2 + 1)
    finally:
        ask("scontrol", "update", "nodename=n1", "state=resume")
    wait_for(lambda: ask("sinfo", "-hn", "n1", "-pmain", "-o%t") == "idle")
    ask("scancel", "--batch", "--signal=USR1", job)  # as before its time limit
    wait_for(lambda: facts(job)["Restarts"] == "2", explain=logs)
    (notes / "hurry").touch()
    assert ended(job)["JobState"] == "COMPLETED", logs()
    (folder,) = Path("runs").iterdir()
    launches = json.loads((folder / "run.json").read_text())["launches"]
    assert [launch["ranks"][0] for launch in launches] == ["2", "1", "2"]
    assert summary(folder)["weights_hash"] == whole.summary["weights_hash"]
    assert_same_run(folder, "whole")
