"""A sweep on a real SLURM."""

import csv
import re
from pathlib import Path

import pytest

from tests.helpers import assert_same_run, read_notes, wait_for
from tests.runner.launch.test_slurm import (
    DAWDLE,
    ask,
    cluster,  # noqa: F401
    ended,
    hurry_once_requeued,
    logs,
    project,  # noqa: F401
    pytestmark,  # noqa: F401
    submit,
)


@pytest.mark.lengthy
def test_a_sweep_is_one_array_whose_tasks_requeue_on_their_own(start, inject, unbroken):
    notes = inject(**DAWDLE)
    job = re.search(
        r"Submitted job (\d+), an array of 2",
        submit(start, "-m", "seed=0,1", "run_dir=sweep").output,
    )[1]
    wait_for(
        lambda: len({note["pid"] for note in read_notes(notes, "dawdling")}) == 2, explain=logs
    )
    ask("scancel", "--batch", "--signal=USR1", f"{job}_0")
    hurry_once_requeued(f"{job}_0", notes)
    assert [ended(f"{job}_{task}")["Restarts"] for task in (0, 1)] == ["1", "0"]
    assert_same_run("sweep/seed-0", unbroken(1))
    with Path("sweep/summary.csv").open() as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["finished"] * 2
