"""Sharding, retention, stopping and schedules, as properties."""

import math
from itertools import islice

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import Plan
from instep.engine.schedules import Cosine, Linear, Plateau
from instep.engine.state import State
from instep.engine.stopping import Goal, Patience
from tests.helpers import fit_tiny

scores = st.lists(
    st.sampled_from([0.0, 0.5, 1.0, 1.5, 2.0, 3.0, math.nan]), min_size=1, max_size=20
)
modes = st.sampled_from(["min", "max"])


@given(st.integers(1, 9), st.integers(1, 4), st.integers(0, 200))
def test_the_shares_cover_a_batch_once_in_order_and_evenly(ranks, accumulate, spare):
    size = ranks * accumulate + spare
    plans = [Plan(0, size, 1, accumulate, rank=rank, world_size=ranks) for rank in range(ranks)]
    parts = [range(size)[share] for plan in plans for share in plan.shares()]
    assert [index for part in parts for index in part] == list(range(size))
    assert 1 <= min(map(len, parts)) >= max(map(len, parts)) - 1


@given(st.integers(1, 9), st.integers(0, 200), st.integers(1, 30))
def test_evaluation_batches_are_those_of_one_rank(ranks, size, batch):
    plans = [Plan(0, 1, batch, rank=rank, world_size=ranks) for rank in range(ranks)]
    batches = sorted((b for plan in plans for b in plan.eval_indices(size)), key=lambda b: b.start)
    assert batches == Plan(0, 1, batch).eval_indices(size)
    assert [index for batch in batches for index in batch] == list(range(size))


@given(st.integers(1, 20), st.integers(0, 60), st.integers(0, 100), st.integers(0, 5))
def test_the_order_follows_from_the_seed_and_the_step(batch, spare, start, seed):
    plan, size = Plan(seed, batch, 1), batch + spare
    unbroken = [b.tolist() for b in islice(plan.train_indices(size, 0), start + 90)]
    assert [b.tolist() for b in islice(plan.train_indices(size, start), 5)] == unbroken[
        start : start + 5
    ]
    epoch = [index for each in unbroken[: size // batch] for index in each]
    assert len(set(epoch)) == len(epoch) == size - size % batch


@given(scores, modes, st.integers(1, 4))
def test_the_kept_steps_are_the_best_and_the_earliest(values, mode, keep):
    state = State(99, Goal("m", mode), keep)
    for state.step, value in enumerate(values, 1):
        state.record({"m": value})
    finite = [(v if mode == "min" else -v, step) for step, v in enumerate(values, 1) if v == v]
    assert state.kept == [step for _, step in sorted(finite)[:keep]]


@given(scores, modes, st.integers(1, 4), st.sampled_from([0, 0.5, 0.7]), st.integers(0, 20))
def test_early_stopping_counts_validations_and_survives_a_resume(
    values, mode, limit, delta, resume_at
):
    sign, best, last_gain, expected = (1 if mode == "min" else -1), math.inf, 0, None
    for step, value in enumerate(values, 1):
        if sign * value < best - delta:
            best, last_gain = sign * value, step
        if step - last_gain == limit:
            expected = step
            break

    def fresh():
        return State(99, Goal("m", mode), 1, Patience(Goal("m", mode), limit, delta))

    state, stopped = fresh(), None
    for step, value in enumerate(values, 1):
        if step == resume_at:
            saved, state = state.state_dict(), fresh()
            state.load_state_dict(saved)
        state.step = step
        state.record({"m": value})
        if state.outcome:
            stopped = step
            break
    assert stopped == expected


@given(scores, modes, st.integers(1, 3))
def test_the_plateau_schedule_cuts_where_torchs_does(values, mode, patience):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, mode, 0.5, patience - 1, 0.2, "abs", eps=0
    )
    ours = Plateau(monitor="m", mode=mode, patience=patience, min_delta=0.2)
    for value in values:
        ours.observe({"m": value})
        theirs.step(value)
        assert ours.factor(5, 10) == optimizer.param_groups[0]["lr"]


def test_schedules_warm_up_and_then_decay():
    assert [Linear(2).factor(step, 6) for step in range(6)] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert [Cosine(0, final=0.2).factor(step, 2) for step in range(3)] == pytest.approx(
        [1, 0.6, 0.2]
    )


def test_a_run_follows_its_plateau_schedule():
    run = fit_tiny("run", "schedule=plateau", "schedule.patience=1", "schedule.min_delta=9")
    rates = {line["step"]: line["train/lr"] for line in run.history}
    assert [rates[step] for step in (12, 20, 24, 32)] == [0.02, 0.02, 0.01, 0.005]


def test_max_steps_replaces_max_epochs():
    assert (
        fit_tiny("epochs", "trainer.max_steps=null", "trainer.max_epochs=2").summary["step"] == 26
    )
    assert fit_tiny("steps", "trainer.max_steps=30", "trainer.max_epochs=2").summary["step"] == 30


def test_the_logged_loss_does_not_depend_on_how_often_it_is_logged():
    each = [line["train/loss"] for line in fit_tiny("each", "trainer.log_every=1").history]
    tens = [line["train/loss"] for line in fit_tiny("tens", "trainer.log_every=10").history]
    assert tens == pytest.approx([sum(each[start : start + 10]) / 10 for start in range(0, 60, 10)])
