"""The manual is held to the code."""

import math
import random
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from instep import __all__ as public_names
from instep.runner.config import schema
from tests import ROOT
from tests.helpers import summary

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    blocks = re.findall(r"```bash\n(.*?)```", page.read_text(), re.S)
    return [
        shlex.split(line, comments=True) for block in blocks for line in block.splitlines() if line
    ]


def needs_slurm(words):
    return words[0] == "sbatch" or "launcher=slurm" in words


@pytest.fixture
def checkout():
    for name in ("src", "conf", "scripts"):
        shutil.copytree(ROOT / name, name)


def test_the_key_reference_lists_exactly_the_schema():
    reference = (ROOT / "docs/config.md").read_text().partition("## Keys of the groups")[0]
    rows = re.findall(r"(?m)^\| (`.*?) \|", reference.partition("## Keys")[2])
    listed = {key for row in rows for key in re.findall(r"`(.*?)`", row)}
    assert listed == {*schema.COMMON, *schema.EVAL_ONLY, schema.FREE_SECTION}


def test_the_python_page_lists_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in public_names if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_loop_stays_one_page():
    assert len((ROOT / "src/engine/loop.py").read_text().splitlines()) <= 100


def test_the_readmes_commands_work(start, checkout):
    """Each is cut to one epoch. test_slurm.py runs the ones for a cluster."""
    for words in commands(PAGES[0]):
        if words[0] == "make":  # a dry run, since this one would install, or test again
            plan = subprocess.check_output(
                [*words, "--dry-run", "--no-print-directory"], cwd=ROOT, text=True
            )
            if words[1] != "train":
                assert "pytest" in plan
                continue
            words = ["python", *shlex.split(plan.splitlines()[-1])[1:]]
        if not needs_slurm(words):
            short = ["trainer.device=cpu", "logger=none"] if words[1] == "src/train.py" else []
            if short and "trainer.max_epochs" not in " ".join(words):
                short.append("trainer.max_epochs=1")
            assert words[0] == "python"
            start(sys.executable, *words[1:], *short).ends()
    assert {summary(path.parent)["status"] for path in Path("runs").rglob("summary.json")} == {
        "finished"
    }


def test_the_guides_example_trains_on_two_ranks_and_predicts(start, checkout):
    guide = ROOT / "docs/extending.md"
    files = re.findall(r"`((?:src|conf)/[\w/.]+)`:\n\n```\w+\n(.*?)```", guide.read_text(), re.S)
    assert len(files) >= 4
    for name, text in files:
        Path(name).write_text(text)
    dice = random.Random(0)
    rows = [(dice.uniform(1, 6), dice.uniform(30, 200)) for _ in range(1000)]
    lines = [f"{rooms},{area},{math.sqrt(area) + rooms}" for rooms, area in rows]
    Path("houses.csv").write_text("\n".join(["rooms,area,price", *lines]))
    for words in commands(guide):
        start(sys.executable, *words[1:], env={"CUDA_VISIBLE_DEVICES": ""}).ends()
    assert summary("runs/houses")["world_size"] == 2
    assert summary("runs/houses")["metrics"]["test/r2"] > 0.95
    (predictions,) = Path("runs").glob("*/predictions.csv")
    assert predictions.read_text().startswith("index,label,prediction\n0,")
