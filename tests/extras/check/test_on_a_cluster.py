"""--check on a real SLURM."""

import pytest

from tests.runner.launch.test_slurm import (
    TWO_NODES,
    cluster,  # noqa: F401
    ended,
    logs,
    project,  # noqa: F401
    pytestmark,  # noqa: F401
    sbatch,
)


@pytest.mark.lengthy
def test_two_jobs_share_a_node_and_each_takes_sbatchs_flags():
    check = sbatch(
        "-N2", "--gpus-per-node=2", "slurm/multinode.sh", "--check", "trainer.device=cpu"
    )
    wrong = sbatch("-N1", *TWO_NODES, "trainer.nodes=2")
    assert (ended(check)["JobState"], ended(wrong)["ExitCode"]) == ("COMPLETED", "2:0"), logs()
    assert (
        "All checks passed" in logs()
        and "trainer.nodes=2, but this job was started with 1 nodes" in logs()
    )
