"""What the core alone does with a run's data: it goes on if that is the same, and else refuses."""

from pathlib import Path

import pytest

from instep import Refused, evaluate, extras, fit, load_config, load_run
from tests import curve
from tests.data import photos
from tests.helpers import assert_same_run, scores_on

pytestmark = pytest.mark.slow

LONGER = "trainer.max_steps=12"


@pytest.fixture(autouse=True)
def _core_alone(monkeypatch):
    monkeypatch.setattr(extras, "for_changed_data", lambda: None)


@pytest.fixture
def files():
    photos.make("photos")
    photos.learn()
    return sorted(Path("photos").glob("*/*"))


def test_the_same_files_elsewhere_resume_exactly_and_keep_their_splits(files):
    photos.learn(LONGER, folder="whole")
    Path("photos").rename("moved")
    again = evaluate("run", ["data.root=moved", "data.test_fraction=0.4"])
    assert again.metrics == scores_on("test", load_run("run").metrics)
    fit(load_config(["resume=run", "data.root=moved", LONGER]))
    assert_same_run("run", "whole")


CHANGES = {
    "deleted": lambda files: files[0].unlink(),
    "overwritten": lambda files: files[0].write_bytes(files[1].read_bytes()),
    "relabelled": lambda files: files[0].rename(files[-1].with_name(f"new{files[0].suffix}")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changed_files_are_refused_unless_all_are_to_be_scored(files, change):
    CHANGES[change](files)
    with pytest.raises(Refused):
        fit(load_config(["resume=run", LONGER]))
    for wish in ([], ["split=test"]):
        with pytest.raises(Refused, match="split=all"):
            evaluate("run", wish)
    assert len(evaluate("run", ["split=all"]).predictions) == len([*Path("photos").glob("*/*")])


def test_another_validation_set_is_scored_only_if_it_is_named():
    run = curve.train()
    other = ["data.val.seed=7"]
    with pytest.raises(Refused, match="split=val"):
        evaluate(run, other)
    assert evaluate(run, [*other, "split=val"]).metrics["val/loss"] != run.metrics["val/loss"]
