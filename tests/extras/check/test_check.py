import re
import shutil
import sys
from pathlib import Path

import pytest

from tests import ROOT
from tests.helpers import TRAIN

CHECK = ["--check", "trainer.gpus=3", "trainer.device=cpu"]


def verdicts(output):
    return re.findall(r"(?m)^(pass|FAIL|skip)  ", output)


def test_the_check_passes_and_leaves_nothing(start):
    for_the_users_model = ["trainer.recompute=true", "trainer.strategy=fsdp"]
    output = start(*TRAIN, *CHECK, *for_the_users_model).ends().output
    assert re.findall(r"rank (\d)  host \S+  device cpu", output) == ["0", "1", "2"]
    assert verdicts(output) == ["pass"] * 6 + ["skip"] and re.search(r"[\d.]+ GB/s", output)
    assert not Path("runs").exists()


@pytest.mark.thorough
def test_the_check_fails_on_an_engine_that_is_wrong(start):
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, name)
    for file, line, mistake in [
        ("src/engine/loss_module.py", "(count * self.unit)", "(20 * self.unit)"),
        ("src/engine/phases.py", "self.optimizer_state.load_state_dict(saved)", "pass"),
    ]:
        text = Path(file).read_text()
        assert line in text
        Path(file).write_text(text.replace(line, mistake))
    output = start(sys.executable, "src/train.py", *CHECK).ends(1).output
    assert verdicts(output) == ["pass", "pass", "pass", "FAIL", "pass", "FAIL", "skip"]
    assert output.count("Try: ") == 2 and "2 of the checks failed" in output


def test_the_check_names_a_folder_that_cannot_be_used(start):
    Path("file").touch()
    output = start(*TRAIN, "--check", "trainer.device=cpu", "run_dir=file").ends(1).output
    assert verdicts(output) == ["pass", "skip", "FAIL"] and "cannot be made" in output


@pytest.mark.cuda
def test_on_a_gpu_the_check_compares_the_graph_too(start):
    output = start(*TRAIN, "--check", "trainer.gpus=1").ends().output
    assert "pass  The CUDA graph differs" in output and "NCCL" in output
