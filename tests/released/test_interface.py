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
from instep.utils.trees import flatten
from tests import ROOT
from tests.helpers import TINY, usable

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


@pytest.mark.parametrize("group", RELEASED["groups"])
def test_every_option_of_a_group_still_composes(group):
    for option in RELEASED["groups"][group]:
        for override in usable(f"{'+' * (group == 'early_stop')}{group}={option}"):
            if group != "sweep":  # it is for the command alone
                assert load_config([override]).seed == 0


@pytest.mark.parametrize("file", RELEASED["keys"])
def test_every_key_keeps_its_default(file):
    content = flatten(OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / f"{file}.yaml")))
    composed = flatten(OmegaConf.to_container(load_config()))  # with the keys of the extras
    for key, default in RELEASED["keys"][file].items():
        if key in content:
            assert content[key] == default, key
        elif usable(whole := f"{file.partition('/')[0]}.{key}"):
            assert composed[whole] == CHANGED_DEFAULTS.get(key, default), key


@pytest.mark.parametrize("script", RELEASED["flags"])
def test_every_flag_is_still_known(start, script):
    takes = {"--config-dir": TINY[1], "-cd": TINY[1], "--config-name": "train", "-cn": "train"}
    words = [word for flag in RELEASED["flags"][script] for word in (flag, takes.get(flag)) if word]
    done = start(sys.executable, ROOT / "src" / script, *words, "no-override").ends(2)
    assert "cannot read the override no-override" in done.output
