"""torch's switches for GPU kernels can be set and read without a GPU."""

import pytest
import torch
from torch.backends import cudnn

from instep import evaluate, fit, load_config
from instep.engine import kernels
from instep.loading import moving
from tests.helpers import fit_tiny

GPU = torch.device("cuda", 0)


@pytest.mark.parametrize(("products", "tf32"), [("highest", False), ("high", True)])
def test_convolutions_take_the_precision_of_matrix_products(products, tf32):
    torch.set_float32_matmul_precision(products)
    try:
        with kernels.chosen(GPU, deterministic=False):
            kernels.settle_fp32(GPU)
            assert cudnn.allow_tf32 == kernels.uses_tf32() == tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert cudnn.allow_tf32 and not cudnn.benchmark, "as they were"


def test_tuning_ends_when_the_images_keep_changing_their_size(capsys):
    with kernels.chosen(GPU, deterministic=False):
        for size in range(1, 100):
            kernels.note_shape(torch.empty(8, 3, 32, 32))
            kernels.note_shape(torch.empty(size, 4))  # such as boxes
        assert cudnn.benchmark
        for size in range(1, 100):
            kernels.note_shape(torch.empty(8, 3, size, 32))
        assert not cudnn.benchmark and capsys.readouterr().out.count("stops tuning") == 1


def test_auto_says_when_it_means_another_precision_than_in_training(capsys):
    run = fit_tiny("run", "trainer.max_steps=2", "trainer.precision=bf16")
    evaluate(run, ["trainer.device=cpu"])
    assert "trained in" not in capsys.readouterr().err
    evaluate(run, ["trainer.device=cpu", "trainer.precision=auto"])
    for steps in (3, 4):  # the second time, the checkpoint is in fp32 too
        fit_tiny("run", f"trainer.max_steps={steps}")
    assert capsys.readouterr().err.count("fp32 here, but the checkpoint was trained in bf16") == 2


@pytest.mark.cuda
def test_fp32_scores_on_a_gpu_are_those_of_a_cpu(capsys):
    run = fit(load_config(["trainer.max_steps=20", "trainer.precision=fp32", "logger=none"]))
    assert "in fp32, without TF32" in capsys.readouterr().out
    on_cpu = evaluate(run, ["trainer.device=cpu"]).metrics["test/loss"]
    assert run.metrics["test/loss"] == pytest.approx(on_cpu, abs=1e-5)
    assert run.summary["speed"]["peak_gpu_memory_gib"] > 0 <= run.summary["speed"]["data_share"]


@pytest.mark.cuda
def test_many_validations_take_no_more_memory_than_one():
    def reserved_after_a_pass():
        for _ in moving.on_device(iter([torch.zeros(2**24).pin_memory()]), GPU):
            torch.cuda.synchronize()
        return torch.cuda.memory_reserved()

    reserved = [reserved_after_a_pass() for _ in range(20)]
    assert reserved[-1] == reserved[2]


@pytest.mark.cuda
def test_batches_of_changing_size_end_the_tuning():
    with kernels.chosen(GPU, deterministic=False):
        list(moving.on_device((torch.zeros(2, 3, size, 8) for size in range(1, 40)), GPU))
        assert not cudnn.benchmark
