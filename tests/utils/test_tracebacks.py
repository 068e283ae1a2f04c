"""An error shows the lines that the user has written, wherever they are, and few others."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import ROOT
from tests.helpers import TINY

STEP = Path("src/engine/step.py")
LINE = "        self.learner.end_step("


@pytest.fixture
def project(start):
    for name in ("src", "conf"):
        shutil.copytree(ROOT / name, name)
    return lambda **options: start(sys.executable, "src/train.py", *TINY, **options).ends(1).output


def commit(title):
    author = ["-c", "user.name=a", "-c", "user.email="]
    for words in (["init"], ["add", "."], [*author, "commit", "-m", title]):
        subprocess.run(["git", *words], check=True, capture_output=True)


def test_an_edit_that_fails_in_a_library_is_shown_without_git(project):
    STEP.write_text(STEP.read_text().replace(LINE, f"        nn.Linear(2, 2)(logged)\n{LINE}"))
    assert "nn.Linear(2, 2)(logged)" in project()


def test_only_an_edited_engine_file_is_shown_above_the_users_code(project):
    commit("Start from the old template")
    fault = {"what": "raise", "step": 2}
    before = project(fault=fault)
    assert "tests/kit.py" in before and "src/engine" not in before
    STEP.write_text(f"{STEP.read_text()}# Mine.\n")
    commit("Mine")
    after = project(fault=fault)
    assert "engine/step.py" in after and "engine/loop.py" not in after
