import sys
from pathlib import Path

import pytest

from instep import load_config
from scripts import gpu_check
from tests import ROOT


@pytest.mark.slow
def test_the_gpu_check_writes_each_result_at_once_and_goes_on_after_a_bad_part(tmp_path):
    out = tmp_path / "out"
    parts = {
        "fails": [["-c", "raise SystemExit('no luck')"], ["-c", "print('never run')"]],
        "hangs": [["-c", "import time; print('half a result'); time.sleep(999)"]],
        "absent": [],
        "reads": [["-c", f"print(open({str(out / 'results.txt')!r}).read())"]],
    }
    assert not gpu_check.run_parts(parts, out, tmp_path, seconds=3)
    verdicts = [line.partition(",")[0] for line in (out / "results.txt").read_text().splitlines()]
    assert verdicts == ["fails: FAILED", "hangs: OUT OF TIME", "absent: skipped", "reads: passed"]
    assert (out / "fails.txt").read_text() == "no luck\n"
    assert (out / "hangs.txt").read_text().startswith("half a result\n")
    assert "hangs: OUT OF TIME" in (out / "reads.txt").read_text()


def test_the_gpu_check_holds_valid_recipes():
    commands = [c for part in gpu_check.parts(Path(), Path("t"), None).values() for c in part]
    recipes = [load_config(command[1:]) for command in commands if command[0] == "src/train.py"]
    assert [recipe.seed for recipe in recipes][:3] == [0, 1, 2]
    assert gpu_check.PART_SECONDS + gpu_check.STOP_SECONDS < 8 * 60


def test_the_gpu_check_does_not_pass_without_a_gpu(start):
    script = ROOT / "scripts" / "gpu_check.py"
    assert (
        "no GPU" in start(sys.executable, script, env={"CUDA_VISIBLE_DEVICES": ""}).ends(2).output
    )
