"""What only a real GPU can show. test_device.py has the rest."""

import pytest
import torch

from tests import curve
from tests.helpers import ON_GPU, TINY, TRAIN, summary
from tests.nccl import by_hand, two_ranks

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

BASE = ["trainer.max_steps=30", "trainer.val_every=12", "trainer.deterministic=true", "logger=none"]


def test_more_ranks_than_gpus_are_refused(start):
    done = start(*TRAIN, "trainer.gpus=2", env={"CUDA_VISIBLE_DEVICES": "0"}).ends(2)
    assert "trainer.gpus=2, but only 1 GPUs are visible (CUDA_VISIBLE_DEVICES=0)" in done.output


def test_two_nccl_ranks_sync_batchnorm_beside_ddp_are_timed_and_exit(start):
    for node in two_ranks(start, by_hand(*BASE, "trainer.sync_batchnorm=true", "run_dir=run")):
        node.ends()
    assert summary("run")["speed"]["slowest_by"] >= 0 and summary("run")["status"] == "finished"


def test_a_stuck_nccl_rank_is_named(start):
    def words(node, port):
        rendezvous = ["launcher=torchrun", "launcher.address=127.0.0.1", f"launcher.port={port}"]
        shape = ["trainer.nodes=2", f"launcher.node_rank={node}", "trainer.timeout=8s"]
        return [*TRAIN, *TINY, "run_dir=run", "trainer.device=cuda", *rendezvous, *shape]

    nodes = two_ranks(start, words, fault={"what": "sleep", "rank": 1, "step": 15})
    for node in nodes:
        assert "Rank 1 on" in node.ends(1).output and "did not arrive at step 15" in node.output
        assert "sleep_for_ever" in node.output


class DrawsOnTheGpu(curve.Regress):
    generator = None

    def loss(self, batch):
        self.generator = self.generator or torch.Generator("cuda").manual_seed(1)
        noise = torch.randn(batch[0].shape, generator=self.generator, device="cuda")
        return super().loss((batch[0] + noise, batch[1]))


def test_a_generator_on_the_gpu_is_resumed_there():
    curve.assert_resumes_exactly(*ON_GPU, "trainer.deterministic=true", task=DrawsOnTheGpu)
