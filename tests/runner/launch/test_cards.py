import os
from pathlib import Path

import pytest
import torch

from instep import Refused
from instep.runner.launch import cards
from tests.helpers import fit_tiny

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
CUDA_12 = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


@pytest.mark.parametrize(
    ("capability", "built_for", "build"),
    [(70, CUDA_13, "cu126"), (100, CUDA_12, "cu130"), (89, CUDA_13, ""), (130, CUDA_13, "")],
)
def test_a_card_without_kernels_gets_a_build_that_has_them(capability, built_for, build):
    problem = cards.why_no_kernels("card", capability, built_for, "2.14.1+cu130")
    assert f"={build} torch==2.14.1 " in problem if build else problem == ""


@pytest.fixture
def nvidia_smi(monkeypatch):
    def says(line):
        Path("nvidia-smi").write_text(f"#!/bin/sh\necho '{line}'\n")
        Path("nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)

    return says


@pytest.mark.parametrize(
    ("card", "cuda", "named"),
    [
        ("A100, 8.0, 535.104.05", "13.0", ["driver 580", "535.104.05", "=cu126"]),
        ("H100, 9.0, 580.65", None, ["without CUDA", "=cu130"]),
        ("B200, 10.0, 570.1", "13.0", ["none for this card"]),
        ("H100, 9.0, 580.65", "13.0", ["Check nvidia-smi"]),
        ("Failed to initialize NVML", "13.0", ["Check nvidia-smi"]),
    ],
)
def test_a_driver_that_is_too_old_is_named(nvidia_smi, card, cuda, named):
    nvidia_smi(card)
    assert all(words in cards.why_no_cuda(cuda, "2.14.1") for words in named)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a working GPU")
def test_that_is_said_before_launch(nvidia_smi):
    nvidia_smi("Tesla K80, 3.7, 470.82")
    with pytest.raises(Refused, match=r"Tesla K80, 470\.82, is too old"):
        fit_tiny("run", "trainer.device=cuda")
