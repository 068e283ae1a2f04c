import sys

import pytest

from instep.runner.cli import hints

TORCHRUN = {"RANK": "0", "WORLD_SIZE": "4", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
SRUN = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_NUM_NODES": "2"}
SRUN |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}


@pytest.mark.parametrize(
    ("variables", "has_node_rank", "expected"),
    [
        (TORCHRUN, False, "python src/train.py resume={}"),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "2"}, False, "on every node, under torchrun as before"),
        ({}, True, "resume={} launcher.node_rank=N  # on every node, with its own N"),
        (
            SRUN | {"SLURM_GPUS_ON_NODE": "2"},
            False,
            "--gpus-per-node=2 slurm/multinode.sh resume={}",
        ),
        (SRUN, False, "--ntasks-per-node=2 slurm/own_flags.sh resume={}"),
    ],
)
def test_the_resume_command_fits_the_way_the_job_began(
    monkeypatch, variables, has_node_rank, expected
):
    monkeypatch.setattr(sys, "argv", ["src/train.py", "seed=1"])
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert hints.to_resume(None, has_node_rank).endswith(expected)
