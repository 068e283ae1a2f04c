"""The manual is held to the code."""

import math
import random
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch

from instep import __all__ as public_names
from instep import extras, load_run
from instep.runner.config import schema
from scripts import key_table
from tests import ROOT
from tests.helpers import checkpoint, summary, wait_for

PAGES = [ROOT / "README.md", ROOT / "AGENTS.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES += sorted(ROOT.glob("src/extras/**/README.md"))
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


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


def test_the_table_of_keys_is_current_and_explains_every_key():
    tables = key_table.tables()
    for page, table in tables.items():
        assert table in page.read_text(), "run scripts/key_table.py"
    rows = [line.split(" | ") for table in tables.values() for line in table.splitlines()[2:]]
    assert {row[0].strip("|` ") for row in rows} == {*schema.KEYS, *schema.EVAL_KEYS}
    assert [row[0] for row in rows if not row[2]] == [], "give each a comment in its YAML file"


def test_the_python_page_lists_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    assert [name for name in public_names if not re.search(rf"`{name}\b", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        if target.resolve().parents[1] == ROOT / "src/extras" and not target.parent.exists():
            assert f'"{target.parent.name}"' in Path(extras.__file__).read_text()  # a deleted one
            continue
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_pages_that_the_code_names_exist():
    files = [path for top in ("src", "conf", "slurm") for path in (ROOT / top).rglob("*")]
    texts = (path.read_text() for path in files if path.suffix in (".py", ".yaml", ".sh"))
    named = {name for text in texts for name in re.findall(r"docs/[\w-]+\.md", text)}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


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


def follow(guide):
    """Writes the guide's files, and makes its edits."""
    path, text = r"`((?:src|conf)/[\w/.]+)`:\n\n", guide.read_text()
    blocks = re.findall(rf"{path}```(\w+)\n(.*?)```", text, re.S)
    for name, language, content in blocks:
        if language == "diff":
            lines, before = content.splitlines(keepends=True), Path(name).read_text()
            old = "".join(line[1:] for line in lines if line[0] != "+")
            assert before.count(old) == 1
            content = before.replace(old, "".join(line[1:] for line in lines))
        Path(name).write_text(content)
    return [name for name, language, _ in blocks if language == "diff"]


@pytest.mark.thorough
def test_the_tutorial_works(start, checkout):
    """Each run is cut to one epoch. Other tests kill runs and submit them."""
    guide = ROOT / "docs/tutorial.md"
    follow(guide)
    script = re.search(r"```python\n(.*?)```", guide.read_text(), re.S)[1]
    Path("make_photos.py").write_text(f"import tests\n{script}")  # which finds the package
    for words in commands(guide):
        short = ["trainer.max_epochs=1", "logger=none"] if words[1] == "src/train.py" else []
        start(sys.executable, *words[1:], *short, env=NO_GPU).ends()
    assert summary("runs/photos")["world_size"] == 2
    header = Path("runs/predicted/predictions.csv").read_text().splitlines()[0]
    assert header in guide.read_text()


@pytest.mark.thorough
def test_the_recipes_for_your_own_code_work(start, checkout):
    guide = ROOT / "docs/extending.md"
    assert follow(guide) == [], "it needs no edit to the engine"
    dice = random.Random(0)
    rows = [(dice.uniform(1, 6), dice.uniform(30, 200)) for _ in range(1000)]
    lines = [f"{rooms},{area},{math.sqrt(area) + rooms}" for rooms, area in rows]
    Path("houses.csv").write_text("\n".join(["rooms,area,price", *lines]))
    for words in commands(guide):
        quiet = ["logger=none", "trainer.max_epochs=2"] if "data=blobs" in words else []
        start(sys.executable, *words[1:], *quiet, env=NO_GPU).ends()

    assert summary("runs/houses")["world_size"] == 2
    assert summary("runs/houses")["metrics"]["test/r2"] > 0.95
    (predictions,) = Path("runs").glob("*_eval/predictions.csv")
    assert predictions.read_text().startswith("index,label,prediction\n0,")

    lines = load_run("runs/callback").history
    assert [line["step"] for line in lines if 0 < line.get("sparsity/share", 0) < 1] == [2, 4]

    run = load_run("runs/logger")
    with closing(sqlite3.connect("metrics.db")) as database:
        rows = set(database.execute("select step, name, value from metrics"))
    logged = {(line["step"], k, v) for line in run.history for k, v in line.items() if k != "step"}
    assert rows == logged | {(4, f"best/{k}", v) for k, v in run.metrics.items()}

    scores = summary("runs/sets")["metrics"]
    assert summary("runs/sets")["best"]["value"] == scores["val_noisy/loss"] > scores["val/loss"]
    assert summary("runs/noisy")["metrics"]["test_noisy/loss"] == scores["test_noisy/loss"]

    assert summary("runs/all")["best"]["path"] == "checkpoints/last.pt"
    assert {name.partition("/")[0] for name in summary("runs/all")["metrics"]} == {
        "test",
        "test_noisy",
    }


@pytest.mark.thorough
def test_the_commands_of_the_cookbook_work(start, checkout):
    """tests/engine/test_methods.py checks what its code computes."""
    guide = ROOT / "docs/methods.md"
    follow(guide)
    for words in commands(guide):
        start(sys.executable, *words[1:], env=NO_GPU).ends()
    assert "train/sharpness" in load_run("runs/sam").history[-1]
    assert len(list(Path("runs").rglob("summary.json"))) == len(commands(guide))


def test_the_three_edits_of_the_tour_work(start, checkout):
    guide = ROOT / "docs/engine.md"
    if "clip_value" in Path("src/engine/step.py").read_text():
        pytest.skip("this project has made the edits")
    shutil.copytree(ROOT / "docs", "docs")
    start(sys.executable, "src/train.py", "debug=fast", "run_dir=runs/old", env=NO_GPU).ends()
    follow(guide)
    for words in commands(guide):
        start(sys.executable, *words[1:], env=NO_GPU).ends()

    learnt = [load_run(f"runs/{name}").history[-1]["train/loss"] for name in ("old", "clipped")]
    assert learnt[0] < 2 < learnt[1]
    assert "`trainer.clip_value`" in Path("docs/config.md").read_text()
    start(sys.executable, "src/train.py", "trainer.clip_value=-1").ends(2)

    weights = load_run("runs/sizes").model.parameters()
    size = torch.nn.utils.get_total_norm(weights).item()
    assert load_run("runs/sizes").history[-1]["train/weight_norm"] == pytest.approx(size, rel=1e-2)

    # An older run gets the new key's default, and both of its ranks heed the file.
    longer = ["resume=runs/old", "trainer.gpus=2", "trainer.max_steps=100000"]
    resumed = start(sys.executable, "src/train.py", *longer, env=NO_GPU)
    wait_for(lambda: len(load_run("runs/old").history) > len(load_run("runs/sizes").history))
    Path("STOP").touch()
    resumed.ends(128 + signal.SIGTERM)
    assert summary("runs/old")["status"] == "interrupted"
    assert checkpoint("runs/old")["step"] == summary("runs/old")["step"] > 4
    assert load_run("runs/old").config.trainer.clip_value is None


@pytest.mark.thorough
def test_the_recipes_for_ordinary_pytorch_work(start, checkout):
    guide = ROOT / "docs/plain-pytorch.md"
    follow(guide)
    for words in commands(guide):
        start(sys.executable, *words[1:], env=NO_GPU).ends()
    assert "start to train after step 2" in Path("runs/probe/log.txt").read_text()
    assert load_run("runs/steps").history[-1]["train/lr"] == pytest.approx(1e-4)


ON_TWO_RANKS = """
import copy, os, torch, torch.distributed as dist
from torch.utils.data import default_collate
from tests import kit
{step}
task, points, order = kit.Weighted(kit.Net(plain=True)), kit.Points(9), torch.arange(9)[None]
alone = copy.deepcopy(task)
loss = alone.loss(points[order[0]])
(loss.total / loss.count).backward()
torch.optim.SGD(alone.parameters(), lr=1).step()

rank = int(os.fork() == 0)
dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size=2)
step(task, torch.optim.SGD(task.parameters(), lr=1), points, order, 0, rank, 2)
dist.barrier()
torch.testing.assert_close(task.state_dict(), alone.state_dict())
"""


def test_the_step_in_plain_pytorch_gives_one_processs_weights_on_two_ranks(start):
    step = re.findall(r"```python\n(.*?)```", (ROOT / "docs/engine.md").read_text(), re.S)[0]
    start(sys.executable, "-c", ON_TWO_RANKS.format(step=step)).ends()
