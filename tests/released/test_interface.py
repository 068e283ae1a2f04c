"""What a release offered still works. release_1.yaml lists it."""

import importlib
import inspect
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import instep
from instep import load_config
from tests import ROOT
from tests.helpers import TINY

RELEASED = yaml.safe_load(Path(__file__).with_name("release_1.yaml").read_text())
CHANGED_DEFAULTS = {"cuda_graph": False}  # each has its upgrade step in CHANGELOG.md


def module(path):
    return importlib.import_module(f"{instep.__name__}.{path}")


def assert_accepts_the_same_calls(function, released):
    """The released parameters come first, as they were. Any further ones are optional."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    written = [p.name if p.default is p.empty else f"{p.name}={p.default!r}" for p in parameters]
    old = released[1:-1].split(", ") if released != "()" else []
    assert written[: len(old)] == old
    assert all(p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters[: len(old)])
    assert all(p.default is not p.empty or p.kind is p.VAR_KEYWORD for p in parameters[len(old) :])


@pytest.mark.parametrize("path", RELEASED["names"])
def test_a_public_name_keeps_its_signature(path):
    name, _, member = path.partition(".")
    assert name in instep.__all__
    found = getattr(getattr(instep, name), member) if member else getattr(instep, name)
    if RELEASED["names"][path] is not None:
        assert_accepts_the_same_calls(found, RELEASED["names"][path])


@pytest.mark.parametrize("path", RELEASED["targets"])
def test_a_shipped_target_keeps_its_path_and_its_arguments(path):
    home, _, name = path.rpartition(".")
    assert_accepts_the_same_calls(getattr(module(home), name), RELEASED["targets"][path])


@pytest.mark.parametrize("path", RELEASED["imports"])
def test_the_import_lines_that_forks_have_copied_still_work(path):
    assert [name for name in RELEASED["imports"][path] if not hasattr(module(path), name)] == []


@pytest.mark.parametrize("group", RELEASED["groups"])
def test_every_option_of_a_group_still_composes(group):
    for option in RELEASED["groups"][group]:
        if group == "sweep":  # it is for the command alone, and test_sweep.py runs it
            assert (ROOT / "conf" / group / f"{option}.yaml").exists()
        else:
            assert load_config([f"{'+' * (group == 'early_stop')}{group}={option}"]).seed == 0


@pytest.mark.parametrize("file", RELEASED["keys"])
def test_every_key_keeps_its_default(file):
    content = OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / f"{file}.yaml"))
    for key, default in RELEASED["keys"][file].items():
        value = content
        for part in key.split("."):
            value = value[part]
        assert value == CHANGED_DEFAULTS.get(key, default), key


def test_a_root_config_of_the_release_needs_no_later_key(start):
    """People copy conf/train.yaml and conf/trainer/default.yaml, and name them with -cn."""
    keys = RELEASED["keys"]
    own = OmegaConf.create({"defaults": ["_self_", {"logger": "none"}, {"launcher": "local"}]})
    own.defaults += [{"data": "sample"}, {"model": "mlp"}, {"task": "classify"}]
    own.defaults += [{"optimizer": "sgd"}, {"schedule": "constant"}]
    for key, value in keys["train"].items():
        OmegaConf.update(own, key, value)
    own.trainer = keys["trainer/default"] | {"max_steps": 2, "device": "cpu"}
    Path("mine").mkdir()
    OmegaConf.save(own, "mine/own.yaml")
    done = start(sys.executable, ROOT / "src/train.py", "-cd", "mine", "-cn", "own").ends()
    assert "Finished" in done.output


@pytest.mark.parametrize("script", RELEASED["flags"])
def test_every_flag_is_still_known(start, script):
    takes = {"--config-dir": TINY[1], "-cd": TINY[1], "--config-name": "train", "-cn": "train"}
    words = [word for flag in RELEASED["flags"][script] for word in (flag, takes.get(flag)) if word]
    done = start(sys.executable, ROOT / "src" / script, *words, "no-override").ends(2)
    assert "cannot read the override no-override" in done.output
