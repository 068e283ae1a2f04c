"""The lock file, the ranges in pyproject.toml and a run's record agree."""

import json
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests import ROOT
from tests.helpers import fit_tiny

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_the_lock_file_has_every_dependency_within_its_range():
    locked = {}
    for each in map(Requirement, (ROOT / "requirements.lock").read_text().splitlines()):
        (exact,) = each.specifier
        locked.setdefault(each.name, []).append(exact.version)
    optional = (line for lines in PROJECT["optional-dependencies"].values() for line in lines)
    for wanted in map(Requirement, [*PROJECT["dependencies"], *optional]):
        if wanted.name != PROJECT["name"]:
            versions = locked.get(canonicalize_name(wanted.name))
            assert versions and all(map(wanted.specifier.contains, versions)), "run `make lock`"


def test_a_run_records_every_package_as_pip_would_install_it():
    fit_tiny("run", "trainer.max_steps=1")
    (launch,) = json.loads(Path("run/run.json").read_text())["launches"]
    listed = map(Requirement, launch["requirements"])
    recorded = {canonicalize_name(each.name): each for each in listed}
    installed = {canonicalize_name(each.name) for each in metadata.distributions() if each.name}
    assert installed - recorded.keys() <= {canonicalize_name(PROJECT["name"])}
    for name in ("torch", "pyyaml", "pytest"):
        assert str(recorded[name].specifier) == f"=={metadata.version(name)}"
