"""Slices under an elastic torchrun."""

from pathlib import Path

import pytest

from tests.helpers import TINY, fit_tiny, free_port, summary, wait_for
from tests.runner.launch.test_torchrun import SCRIPT


@pytest.mark.lengthy
def test_an_elastic_job_with_slices_outlives_its_rank_0_and_ends_with_the_same_hash(start):
    whole = fit_tiny("whole", "trainer.slices=4")
    shared = {"NNODES": "1:2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "127.0.0.1"}
    shared |= {"MASTER_PORT": str(free_port())}
    shared |= {
        "PET_RDZV_CONF": "last_call_timeout=2,keep_alive_interval=1,keep_alive_max_attempt=8"
    }

    def node(address):  # torchrun gives rank 0 to the lowest address
        slowly = {"what": "dawdle", "step": 15, "seconds": 0.2}
        variables = shared | {"PET_LOCAL_ADDR": address}
        return start(SCRIPT, *TINY, "trainer.slices=4", fault=slowly, env=variables)

    def trains_as(job, ranks):
        def so_far():
            return list({note["pid"]: note["rank"] for note in job.notes("dawdling")}.values())

        wait_for(lambda: so_far() == ranks, explain=lambda: job.output)

    stays = node("127.0.0.2")
    trains_as(stays, [0])
    lost = node("127.0.0.1")
    trains_as(stays, [0, 1])
    lost.kill()
    trains_as(stays, [0, 1, 0])
    new = node("127.0.0.1")
    trains_as(new, [0])
    for job in (stays, new):
        (job.notes_folder / "hurry").touch()
    assert new.ends().output.count("Resuming at step") == 1 and stays.ends()
    (folder,) = Path("runs").iterdir()
    assert (summary(folder)["weights_hash"], summary(folder)["world_size"]) == (
        whole.summary["weights_hash"],
        2,
    )
