"""scripts/soak.py."""

import sys

import pytest

from tests import ROOT
from tests.helpers import needs


@pytest.mark.lengthy
@needs("slices", "fsdp")
def test_the_soak_survives_a_few_kills(start):
    output = start(sys.executable, ROOT / "scripts" / "soak.py", "--kills", "2").ends().output
    assert "2 kills" in output and "the same bits" in output


@pytest.mark.lengthy
@needs("slices", "fsdp", "sweeps")
def test_a_parallel_halving_sweep_survives_a_few_kills(start):
    soak = start(sys.executable, ROOT / "scripts" / "soak.py", "--kills", "3", "--sweep")
    assert "the same bits" in soak.ends().output
