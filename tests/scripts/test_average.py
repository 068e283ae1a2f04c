import sys

import pytest

from instep import Refused, evaluate
from tests import ROOT, cookbook
from tests.cookbook import run, settings
from tests.curve import weights
from tests.helpers import largest_gap

AVERAGE = (sys.executable, ROOT / "scripts/average.py")
LAST = ("a/checkpoints/last.pt", "b/checkpoints/last.pt")


def test_the_mean_of_two_checkpoints_is_scored_and_started_from(start):
    run(settings("Plain"), "a")
    run(settings("SAM", "optimizer.lr=1"), "b")
    start(*AVERAGE, *LAST, "--out", "mean.pt").ends()
    model = cookbook.net()
    model.load_state_dict({k: (v + weights("b")[k]) / 2 for k, v in weights("a").items()})
    expected = cookbook.entropy(model, *cookbook.Blobs(23, 1)[:], {}).item()
    scores = evaluate("mean.pt", ["split=val", "trust=true"]).metrics
    assert scores["val/loss"] == pytest.approx(expected, abs=1e-6)

    run(settings("Plain", "init_from=mean.pt", "optimizer.lr=0"), "further")
    assert largest_gap(weights("further"), model.state_dict()) < 1e-7
    with pytest.raises(Refused, match="init_from"):
        run(settings("Plain", "resume=mean.pt"), "resumed")
    start(*AVERAGE, *LAST, "--out", "mean.pt").ends(2)  # it overwrites nothing


def test_other_models_are_refused(start):
    run(settings("Plain"), "a")
    run(settings("Plain", "+model.norm=true"), "b")
    assert "does not fit" in start(*AVERAGE, *LAST, "--out", "mean.pt").ends(2).output
