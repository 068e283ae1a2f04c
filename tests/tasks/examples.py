"""What every example must do: resume exactly on three ranks, and evaluate on any number."""

import pytest

from instep import evaluate
from tests.helpers import assert_same_run, read_notes, scores_on, summary

SHORT = ["trainer.max_steps=6", "trainer.val_every=3", "trainer.device=cpu", "logger=none"]


def on_three_ranks(on_ranks, name, overrides):
    whole = [*SHORT, *overrides]
    brief = [*whole, "trainer.max_time=0.001s"]
    return on_ranks(
        name, 3, {"unbroken": whole, "broken": brief, "./broken": brief, "././broken": whole}
    )


def assert_resumes_and_evaluates(runs):
    assert len(read_notes(runs / "broken-notes", "result")) == 9
    assert_same_run(runs / "broken", runs / "unbroken")
    own = summary(runs / "unbroken")["metrics"]
    alone = evaluate(runs / "unbroken", ["trainer.device=cpu"])
    split = "test" if "test/loss" in own else "val"
    assert alone.metrics == pytest.approx(scores_on(split, own), rel=1e-12)
    return alone
