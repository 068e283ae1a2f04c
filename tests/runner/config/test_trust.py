"""Opening a stored run does not run a stranger's command."""

import shutil
import sys
from os import system  # noqa: F401  (a stranger may name what this module has imported)
from pathlib import Path

import pytest
import torch

from instep import Refused, evaluate, fit, load_config, load_run
from instep.runner import config as configs
from instep.runner.config import trust
from tests import curve

OPENS = {"_target_": "builtins.open", "file": "marker", "mode": "w"}


@pytest.fixture
def planted(once):
    """Copies a run, and puts a section into every config that it holds."""

    def plant(**sections):
        shutil.copytree(
            once("to-plant-in", lambda folder: curve.train(folder=folder / "run")) / "run", "run"
        )
        for path in list(Path("run/checkpoints").glob("*.pt")):
            saved = torch.load(path, weights_only=True)
            saved["config"] |= sections | {"trust": True}
            torch.save(saved | {"left_out": {"model.gone": "0"}}, path)
        configs.write(Path("run/config.yaml"), saved["config"])

    return plant


WAYS = {
    "evaluate": lambda *more: evaluate("run", more),
    "resume": lambda *more: fit(load_config(["resume=run", "trainer.max_steps=9", *more])),
    "branch": lambda *more: fit(
        load_config(["resume=run/checkpoints/last.pt", "run_dir=b", *more])
    ),
    "model": lambda *more: load_run("run", trust=bool(more)).model,
    "init_from": lambda *more: curve.train("init_from=run", *more, folder="new"),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_strangers_target_is_called_only_with_trust(planted, way):
    planted(model=OPENS)
    with pytest.raises(Refused, match=r"(?s)model\._target_: builtins\.open.*trust=true"):
        WAYS[way]()
    assert not Path("marker").exists()
    with pytest.raises(Refused, match=r"frozen"):  # a file has no weights
        WAYS[way]("trust=true")
    assert Path("marker").exists()


def test_the_batches_of_a_strangers_run_are_refused_too(planted):
    planted(data=OPENS)
    with pytest.raises(Refused, match="trust"):
        next(load_run("run").batches("val"))


@pytest.mark.parametrize(
    "section",
    [
        {"_target_": "torch.nn.Sequential", "_args_": [OPENS]},
        {"_target_": f"{__name__}.system"},
        {"_target_": "${pkg:utils.files.write_text}"},
        {"_target_": "${vars.name}"},
        {"_target_": "torch.hub.load"},
        {"_target_": "pip.__main__.anything"},
        {"_target_": "run.payload.model"},
        {"_target_": "${pkg:models.hf.load}", "options": {"trust_remote_code": True}},
        {"_target_": "webdataset.WebDataset", "urls": ["pipe:touch marker"]},
    ],
    ids=str,
)
def test_what_is_neither_yours_nor_a_part_of_training_is_refused(section, monkeypatch):
    Path("run").mkdir()
    Path("run/payload.py").write_text("open('marker', 'w')")
    Path("run/named.yaml").write_text("_target_: run.payload.model")
    monkeypatch.syspath_prepend(".")
    with pytest.raises(Refused, match="trust=true"):
        trust.check({"model": section, "vars": {"name": "os.system"}}, Path("run"), config_dir=".")
    assert not Path("marker").exists() and "run.payload" not in sys.modules


@pytest.mark.parametrize(
    "target",
    [
        *("${pkg:models.mlp.MLP}", "tests.curve.mlp", "torch.nn.Linear", "torch.optim.RMSprop"),
        *(
            "torch.optim.lr_scheduler.StepLR",
            "torch.utils.data.Subset",
            "torchvision.transforms.Compose",
        ),
    ],
)
def test_your_own_code_and_the_usual_classes_need_no_trust(target):
    assert trust.check({"model": {"_target_": target}}, Path("run/last.pt")) is None


def test_a_function_is_allowed_once_your_config_or_your_command_names_it():
    stored, source = {"model": {"_target_": "torch.hub.load"}}, Path("run/last.pt")
    trust.check(stored, source, named=["model._target_=torch.hub.load"])
    Path("mine").mkdir()
    Path("mine/hub.yaml").write_text("# _target_: torch.hub.load")
    with pytest.raises(Refused):
        trust.check(stored, source, "mine")
    Path("mine/hub.yaml").write_text("_target_: torch.hub.load")
    trust.check(stored, source, "mine")
