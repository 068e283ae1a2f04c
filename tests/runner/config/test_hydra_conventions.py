"""Each of Hydra's conventions works, or gets a warning that says what to use in its place."""

import shutil
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from instep import fit, load_config
from tests import kit
from tests.helpers import CONF, TRAIN, fit_tiny

pytestmark = pytest.mark.thorough

SHORT = "trainer.max_steps=2"


class Writes(kit.Scripted):
    def __init__(self, model, folder):
        super().__init__(model)
        self.folder = Path(folder)

    def misbehave(self, step):
        self.folder.mkdir(exist_ok=True)
        (self.folder / str(step)).touch()


def steps_in(folder):
    return sorted(int(path.name) for path in Path(folder, "extras").iterdir())


def writes_to(folder):
    return [f"task._target_={__name__}.Writes", f"+task.folder={folder}/extras"]


@pytest.mark.parametrize("folder", ["${hydra:runtime.output_dir}", "${run_dir}"])
def test_the_output_dir_is_the_runs_folder_wherever_that_goes(folder):
    run = fit(load_config(["experiment=tiny", SHORT, *writes_to(folder)], CONF))
    assert run.config.task.folder == f"{run.folder}/extras" and steps_in(run.folder) == [1, 2]
    assert OmegaConf.load(run.folder / "config.yaml").task.folder == f"{run.folder}/extras"
    shutil.move(run.folder, "moved")
    fit(load_config(["resume=moved", "trainer.max_steps=3"], CONF))
    fit(
        load_config(
            ["resume=moved/checkpoints/last.pt", "run_dir=branch", "trainer.max_steps=4"], CONF
        )
    )
    assert (steps_in("moved"), steps_in("branch")) == ([1, 2, 3], [4]) and not run.folder.exists()


def test_a_config_keeps_its_own_hydra_values_when_another_is_loaded():
    wanted = ["experiment=tiny", SHORT, "+vars.choice=${hydra:runtime.choices.optimizer}"]
    first, _ = (load_config([*wanted, f"optimizer={name}"], CONF) for name in ("sgd", "adamw"))
    assert fit(first).config.vars.choice == "sgd"


def experiment(text):
    Path("own/experiment").mkdir(parents=True)
    Path("own/experiment/mine.yaml").write_text(f"# @package _global_\n{text}")
    return "experiment=mine"


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("job: {env_set: {A: b}}", "hydra.job.env_set has no effect here. Export"),
        ("job: {chdir: true}", "${hydra:runtime.output_dir}"),
        ("callbacks: {mine: {_target_: a.B}}", "callbacks.NAME"),
        ("run: {dir: out}", "hydra.run.dir has no effect here. Set run_dir"),
        ("sweep: {subdir: x}", "named after its values"),
        ("job_logging: {root: {level: DEBUG}}", "log.txt"),
        ("launcher: {_target_: plugins.JoblibLauncher}", "launcher=slurm"),
        ("job: {name: mine}", None),
    ],
)
def test_a_setting_without_effect_gets_one_warning(text, advice, capsys):
    load_config([experiment(f"hydra: {{{text}}}")], "own")
    warnings = capsys.readouterr().err.splitlines()
    assert [advice in line for line in warnings] == ([True] if advice else [])


def test_convert_gets_a_warning(capsys):
    fit_tiny("run", SHORT, "+model._convert_=none", "+task._convert_=all")
    warnings = capsys.readouterr().err
    assert "model._convert_ has no effect" in warnings and "task._convert_" not in warnings


def test_printing_a_broken_config_gives_no_traceback(start):
    done = start(*TRAIN, "--config-dir=own", experiment("a: [1"), "--cfg", "job").ends(2)
    assert "mine.yaml" in done.output and "Traceback" not in done.output
