"""The core on a GPU."""

import pytest

from instep import evaluate, fit, load_config
from tests import cookbook
from tests.helpers import TINY, TRAIN, assert_same_run, scores_on, summary
from tests.nccl import by_hand, two_ranks

pytestmark = [pytest.mark.cuda, pytest.mark.slow]

BASE = ["trainer.max_steps=30", "trainer.val_every=12", "trainer.deterministic=true", "logger=none"]


def train(folder, *overrides):
    return fit(load_config([*BASE, "trainer.gpus=1", f"run_dir={folder}", *overrides]))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(precision):
    train("whole", f"trainer.precision={precision}")
    train("broken", f"trainer.precision={precision}", "trainer.max_time=0.001s")
    train("broken", f"trainer.precision={precision}")
    assert_same_run("broken", "whole")


def test_evaluation_gives_the_runs_own_scores():
    run = train("run", "task.ema=0.9")
    assert evaluate(run, ["trainer.gpus=1"]).metrics == scores_on("test", run.metrics)


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, "fp32") for name in cookbook.METHODS), ("sam", "fp16"), ("sharp_contrast", "fp16")],
)
def test_a_new_method_gives_a_plain_loops_weights(name, precision, accumulate):
    listed, step = cookbook.METHODS[name]
    on_gpu = ["trainer.device=cuda", "trainer.gpus=1", f"trainer.precision={precision}"]
    cookbook.run([*listed, *on_gpu, f"trainer.accumulate={accumulate}"])
    cookbook.assert_as_plain("run", cookbook.plain_loop(step), 2e-2)  # TF32 rounds too


def test_sam_repeats_the_gpus_dropout_and_resumes_exactly():
    on_gpu = ["trainer.device=cuda", "trainer.gpus=1", "trainer.deterministic=true"]
    cookbook.assert_resumes_exactly(cookbook.settings("SAM", "+model.dropout=0.3", *on_gpu))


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
