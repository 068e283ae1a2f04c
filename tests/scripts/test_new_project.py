import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from instep import extras
from scripts.leaving_out import DELETED, EXAMPLES, PARTS, without_passages
from tests import ROOT
from tests.helpers import needs, scores_on, summary
from tests.project.test_versions import PROJECT

pytestmark = pytest.mark.slow

SCRIPT = "scripts/new_project.py"


def run(*words, cwd=".", status=0):
    done = subprocess.run(list(map(str, words)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("My-Lab", "my_lab"),
        ("json", "taken"),
        ("torch", "taken"),
        ("class", "taken"),
        ("../x", "cannot name"),
    ],
)
def test_a_bad_name_is_refused(name, named):
    assert named in run(sys.executable, ROOT / SCRIPT, name, "new", status=2)
    assert not Path("new").exists()


def test_a_folder_that_is_not_empty_is_refused():
    Path("mine.txt").touch()
    assert "not an empty folder" in run(sys.executable, ROOT / SCRIPT, "lab", ".", status=2)
    assert list(Path().iterdir()) == [Path("mine.txt")]


@pytest.mark.parametrize("name", ["z", "a_long_name_for_a_lab"])
def test_a_fork_passes_ruff_under_a_short_and_a_long_name(name):
    run(sys.executable, ROOT / SCRIPT, name, "fork", *["--minimal"] * (name == "z"))
    run("ruff", "check", ".", cwd="fork")
    run("ruff", "format", "--check", ".", cwd="fork")


@pytest.mark.lengthy
def test_a_fork_is_renamed_passes_tests_and_installs_beside_the_template(start, tmp_path):
    run(sys.executable, ROOT / SCRIPT, "my_lab", "fork", "--minimal")
    assert run("git", "status", "--short", cwd="fork") == ""
    with_old_name = run("git", "grep", "-IlE", "instep|Instep|INSTEP", cwd="fork")
    assert with_old_name.split() == ["LICENSE", "README.md"]
    assert (
        "benchmark"
        not in Path("fork/Makefile").read_text() + Path("fork/pyproject.toml").read_text()
    )
    assert "class TrainStep:" in Path("fork/src/engine/step.py").read_text()
    assert not re.search(
        r"gan|gpt|retrieval|shakespeare|sft|pretrain|tokens|hf\.|benchmark|extras/\w+/",
        run("git", "ls-files", cwd="fork"),
    )

    pip = (
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--no-build-isolation",
    )
    run(*pip, "--target", "site", f"git+file://{tmp_path}/fork")
    assert sorted(path.name for path in Path("site").glob("*/")) == [
        "bin",
        "my_lab",
        f"my_lab-{PROJECT['version']}.dist-info",
    ]
    Path("empty/mine/model").mkdir(parents=True)
    Path("empty/mine/model/own.yaml").write_text("_target_: own_model.Own\n")
    Path("empty/own_model.py").write_text(
        "from my_lab.models.mlp import MLP\nclass Own(MLP): ...\n"
    )
    where = {
        "cwd": tmp_path / "empty",
        "env": {"PYTHONPATH": str(tmp_path / "site"), "CUDA_VISIBLE_DEVICES": ""},
    }
    settings = ["--config-dir", "mine", "model=own", "trainer.gpus=2", "debug=fast", "run_dir=run"]
    assert "Own with" in start(tmp_path / "site/bin/my_lab-train", *settings, **where).ends().output
    start(tmp_path / "site/bin/my_lab-eval", "ckpt=run", "run_dir=out", **where).ends()
    assert summary("empty/out")["metrics"] == scores_on("test", summary("empty/run")["metrics"])

    chosen = "format_1 or test_docs and not slow or public_name"
    tests = start(  # it imports every test module, so none may need what was left out
        sys.executable, "-m", "pytest", "-k", chosen, cwd=tmp_path / "fork", env={"PYTHONPATH": ""}
    )
    assert " passed" in tests.ends().output


def test_a_fresh_clone_of_a_fork_merges_later_fixes_and_loses_none():
    def commit():
        run("git", "-c", "user.name=a", "-c", "user.email=", "commit", "-am", "Mine", cwd="clone")

    def update(fixed, status=0):
        for file in fixed:
            with Path("newer/src", file).open("a") as source:
                source.write("# A later fix to instep.\n")
        (line,) = re.findall(r"(?m)^\$ python (.*)", Path("clone/README.md").read_text())
        words = line.replace("FOLDER", "../clone").split()
        return run(sys.executable, *words, cwd="newer", status=status)

    run(sys.executable, ROOT / SCRIPT, "lab", "fork", "--without", "gan")
    run("git", "clone", "fork", "clone")
    for part in PARTS:
        copy = shutil.copytree if (ROOT / part).is_dir() else shutil.copy
        copy(ROOT / part, Path("newer", part))
    assert "already has this template" in update([])
    loop = Path("clone/src/engine/loop.py")
    loop.write_text("# My own line.\n" + loop.read_text())
    Path("clone/src/models/mlp.py").unlink()
    assert "not committed" in update([], status=2)
    commit()

    assert "CONFLICT (modify/delete)" in update(["engine/loop.py", "models/mlp.py"], status=1)
    run("git", "rm", "src/models/mlp.py", cwd="clone")
    commit()
    update(["engine/loop.py"])
    assert loop.read_text().startswith("# My own line.")
    assert loop.read_text().count("# A later fix to lab.") == 2
    assert not [*Path("clone").glob("src/models/mlp.py"), *Path("clone").glob("src/*/gan.py")]
    other = run(sys.executable, ROOT / SCRIPT, "other", "clone", "--update", status=2)
    assert "not made under the name other" in other


@pytest.mark.skipif(bool(DELETED), reason="the options of a deleted extra are not known")
def test_a_minimal_forks_manual_and_configs_name_nothing_that_it_lacks():
    run(sys.executable, ROOT / SCRIPT, "lab", "fork", "--minimal")
    common_words = ["trainer.strategy", "launcher.parallel", "halving.factor", "halving.first_step"]
    names = [key.partition(".")[2] for key in extras.KEYS if key not in common_words]
    names += [
        *extras.OPTIONS,
        *common_words,
        "reproduce.py",
        "--check",
        "-m",
        "compare.py",
        "soak",
        "benchmark.py",
    ]
    names += [f"experiment={name}" for name in EXAMPLES] + [
        "data=text",
        "data=pairs",
        "data=tokens",
    ]
    dead = re.compile(rf"(?<![\w-])({'|'.join(names)})\b(?! ?(the|is|batch))")
    files = [*Path("fork").rglob("*.md"), *Path("fork/conf").rglob("*.yaml")]
    texts = {file: file.read_text() for file in files if file != Path("fork/README.md")}
    assert [(file, found[0]) for file in texts if (found := dead.search(texts[file]))] == []
    for file, text in texts.items():
        links = re.findall(r"\]\((?!http)([^)#]+)", text)
        assert [link for link in links if not (file.parent / link).exists()] == []
        assert text.count("```") % 2 == 0


def test_a_page_that_names_nothing_that_is_gone_stays_as_it_is():
    for page in [*ROOT.glob("docs/*.md"), *ROOT.glob("src/extras/**/*.md")]:
        assert without_passages(page.read_text(), re.compile("no such name")) == page.read_text()


@needs("slices", "muon")
def test_a_fork_keeps_its_choice_and_can_add_an_extra_later(start):
    def extras_of_fork():
        return sorted(path.parent.name for path in Path("fork").glob("src/extras/*/__init__.py"))

    run(sys.executable, ROOT / SCRIPT, "lab", "fork", "--minimal", "--with", "muon")
    assert "already has" in run(sys.executable, ROOT / SCRIPT, "lab", "fork", "--update")
    assert extras_of_fork() == ["muon"]
    train = [
        sys.executable,
        "fork/src/train.py",
        "debug=fast",
        "trainer.slices=2",
        "optimizer=muon",
    ]
    start(*train).ends(2)
    run(sys.executable, ROOT / SCRIPT, "lab", "fork", "--update", "--with", "slices")
    assert extras_of_fork() == ["muon", "slices"] and not Path("fork/src/tasks/gan.py").exists()
    start(*train).ends()
