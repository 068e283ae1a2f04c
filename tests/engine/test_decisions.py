"""Ranks whose own numbers differ still stop and save as one."""

import pytest

from tests.helpers import checkpoint, read_notes, summary

# Alone, rank 0 would never stop and rank 1 would stop at step 3. Their mean is best at step 4.
LOSSES = [[9, 8, 7, 4, 3.9, 3.8, 3.7, 3.6], [1, 1.5, 2, 2.5, 5, 6, 7, 8]]
OPINIONATED = [
    *("experiment=tiny", "task._target_=tests.kit.Opinionated", f"+task.losses={LOSSES}"),
    *("+task.run_dir=${run_dir}", "data.val.size=32", "trainer.val_every=1", "trainer.max_steps=8"),
    *("+early_stop=loss", "early_stop.patience=2", "checkpoint.every=1"),
]
PATCHY = ["experiment=tiny", "task._target_=tests.kit.Patchy", "trainer.max_steps=5"]
CALLS = {
    "opinionated": OPINIONATED,
    "patchy": [*PATCHY, "trainer.find_unused_parameters=true"],
    "slow-score": {
        "overrides": ["experiment=tiny", "trainer.timeout=2s"],
        "fault": {"what": "slow score", "step": 10},
    },
    "slow-data": {
        "overrides": ["experiment=tiny", "trainer.timeout=2s"],
        "fault": {"what": "slow data", "rank": 1, "once": True},
    },
    "bad-score": {"overrides": ["experiment=tiny"], "fault": {"what": "score raises"}},
    "nan": {"overrides": ["experiment=tiny"], "fault": {"what": "nan", "rank": 1, "step": 17}},
    "nan-gradient": {
        "overrides": ["experiment=tiny"],
        "fault": {"what": "nan gradient", "rank": 1, "step": 21},
    },
}


@pytest.fixture
def runs(on_ranks):
    return on_ranks("decisions", 2, CALLS)


def own_losses(runs, rank):
    notes = read_notes(runs / "opinionated-notes", "own")
    return {note["step"]: note["loss"] for note in notes if note["rank"] == rank and note["step"]}


def errors(runs, name):
    """The one error that both ranks raised."""
    first, second = (note["error"] for note in read_notes(runs / f"{name}-notes", "result"))
    assert first == second == summary(runs / name)["reason"]
    assert summary(runs / name)["status"] == "failed"
    return first


def test_ranks_that_disagree_on_stopping_stop_together(runs):
    first, second = (list(own_losses(runs, rank).values()) for rank in (0, 1))
    assert first == sorted(first, reverse=True) and second == sorted(second)
    assert len(first) == len(second) == 6
    assert (summary(runs / "opinionated")["status"], summary(runs / "opinionated")["step"]) == (
        "early_stopped",
        6,
    )


def test_late_and_slow_ranks_agree_on_the_best_and_can_open_it_at_once(runs):
    own_best = [
        min(losses, key=losses.get) for losses in (own_losses(runs, 0), own_losses(runs, 1))
    ]
    assert own_best == [6, 1]
    best = summary(runs / "opinionated")["best"]
    assert (best["step"], best["value"], best["path"]) == (4, 3.25, "checkpoints/step_00000004.pt")
    kept_after = {1: [1], 2: [2, 1], 3: [3, 2], 4: [4, 3], 5: [4, 5]}
    seen = read_notes(runs / "opinionated-notes", "files")
    assert len(seen) == 2 * len(kept_after)
    for note in seen:
        step, kept = note["step"], kept_after[note["step"]]
        expected = {"last.pt": step, "best.pt": kept[0]} | {f"step_{k:08d}.pt": k for k in kept}
        assert note["files"] == expected | ({"previous.pt": step - 1} if step > 1 else {})
    assert checkpoint(runs / "opinionated")["step"] == 6


def test_a_nan_loss_on_one_rank_fails_all_and_saves_no_poison(runs):
    assert "not finite at step 17, on rank 1" in errors(runs, "nan")
    assert checkpoint(runs / "nan")["step"] == 14


def test_nan_weights_are_not_saved_even_when_the_loss_was_finite(runs):
    assert "weights are not finite after step 21" in errors(runs, "nan-gradient")
    saved = checkpoint(runs / "nan-gradient")
    assert saved["step"] == 20 and all(w.isfinite().all() for w in saved["model"].values())


def test_a_failure_of_rank_0_work_reaches_every_rank(runs):
    assert "Rank 0, scoring, failed" in errors(runs, "bad-score")
    assert "ArithmeticError: cannot score" in errors(runs, "bad-score")


@pytest.mark.parametrize(
    ("name", "notice"),
    [("slow-score", "Rank 0 is still scoring"), ("slow-data", "Rank 1 is still building the data")],
)
def test_honest_slow_work_may_outlast_the_timeout_with_a_notice(runs, name, notice):
    assert notice in next(runs.glob("notes-*/output")).read_text()
    assert read_notes(runs / f"{name}-notes", "fault")
    assert summary(runs / name)["status"] == "finished"


def test_unused_parameters_work_with_their_key(runs):
    assert checkpoint(runs / "patchy")["task"]["extra"] < 1


def test_unused_parameters_without_it_get_an_error_that_names_it(tiny):
    assert (
        "trainer.find_unused_parameters=true" in tiny(*PATCHY[1:], "trainer.gpus=2").ends(1).output
    )
