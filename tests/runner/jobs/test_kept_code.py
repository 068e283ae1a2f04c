"""A job runs the code of its first start. A resume by hand runs today's, and says so."""

import zipfile
from pathlib import Path

import pytest

from tests.helpers import EVAL, LOCAL, TINY, TORCHRUN, TRAIN, summary

pytestmark = pytest.mark.thorough

# At step 17, it edits itself and its config, and fails once.
EDITS_ITSELF = """
from pathlib import Path
from tests import kit

VERSION = "first"


class Task(kit.Scripted):
    def __init__(self, model, wish, password=None):
        super().__init__(model)
        kit.note("built", version=VERSION, wish=wish, password=password)

    def misbehave(self, step):
        super().misbehave(step)
        if step == 17 and kit.rank() == 0 and not Path("edited").exists():
            Path("edited").touch()
            for file in (Path(__file__), Path("mine/task/own.yaml")):
                file.write_text(file.read_text().replace("fir" + "st", "second"))
            raise ValueError("once")
"""
PHRASE = "openSesame1"


def write_own_task():
    Path("mine/task").mkdir(parents=True)
    Path("mine/experiment").mkdir()
    for group in ("experiment/tiny", "model/net", "task/scripted"):
        Path("mine", group).parent.mkdir(exist_ok=True)
        Path("mine", f"{group}.yaml").write_text(Path(TINY[1], f"{group}.yaml").read_text())
    Path("mine/own.py").write_text(EDITS_ITSELF)
    Path("mine/task/own.yaml").write_text(f"_target_: own.Task\nwish: first\npassword: {PHRASE}\n")
    return ["--config-dir", "mine", "experiment=tiny", "task=own", "run_dir=run"]


def assert_only_the_first_version_ran(notes):
    assert len({note["pid"] for note in notes}) > 1
    assert {(n["version"], n["wish"], n["password"]) for n in notes} == {("first", "first", PHRASE)}


@pytest.mark.parametrize("by", ["launcher", "torchrun"])
def test_a_restart_runs_the_code_of_the_first_start(start, by):
    if by == "torchrun":
        command = [*TORCHRUN, *LOCAL, "--max-restarts=1", TRAIN[1], *write_own_task()]
    else:
        command = [*TRAIN, *write_own_task(), "launcher.restarts=1"]
    done = start(*command).ends()
    assert "Resuming at step 14" in done.output and "differ" not in done.output
    assert_only_the_first_version_ran(done.notes("built"))
    assert len(list(Path("run").glob("code-*.zip"))) == 1


def test_by_hand_todays_code_runs_and_the_changed_file_is_named(start):
    words = write_own_task()
    start(*TRAIN, *words).ends(1)
    (archive,) = Path("run").glob("code-*.zip")
    assert archive.stat().st_size < 2**20
    with zipfile.ZipFile(archive) as kept:
        assert kept.read("modules/own.py").decode() == EDITS_ITSELF
        assert "src/engine/loop.py" in kept.namelist()

    given = ["-cd", "mine", f"task.password={PHRASE}"]
    for command in ([*EVAL, "ckpt=run", *given], [*TRAIN, "resume=run", *given]):
        done = start(*command).ends()
        assert "differ from the run's:\n  modules/own.py\n" in done.output
        assert {note["version"] for note in done.notes("built")} == {"second"}
    assert summary("run")["status"] == "finished"
