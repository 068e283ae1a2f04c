"""`sweep=halving`."""

import math
import shutil
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from instep import load_run
from instep.extras.sweeps.halving import Standing, survivors
from tests.extras.sweeps.test_sweep import table
from tests.helpers import TINY, TRAIN, assert_same_run, contents, fit_tiny, summary

RATES = (1e-5, 0.002, 0.02, 0.2)
HALVING = (*TRAIN, *TINY, "sweep=halving", "halving.factor=2", "run_dir=sweep")


def statuses():
    return {row["trial"]: (row["status"], int(row["step"])) for row in table()}


@given(
    st.lists(st.tuples(st.booleans(), st.floats(0, 1) | st.just(math.inf)), min_size=1), st.data()
)
def test_the_survivors_are_the_best_in_whatever_order_they_come(entries, data):
    standings = [Standing(*entry, f"setting {n}") for n, entry in enumerate(entries)]
    factor = data.draw(st.integers(2, 5))
    kept = survivors(standings, factor)
    assert kept == survivors(data.draw(st.permutations(standings)), factor)
    assert (len(kept) - 1) * factor < len(standings) <= len(kept) * factor
    assert all(ours[:2] <= other[:2] for ours in kept for other in set(standings) - set(kept))


def test_it_keeps_the_best_means_and_a_survivor_has_the_bits_of_an_unpaused_run(start):
    alone = {
        (rate, seed): fit_tiny(f"alone/{rate}-{seed}", f"optimizer.lr={rate}", f"seed={seed}")
        for rate in RATES
        for seed in (0, 1)
    }

    def by(step):
        def mean(rate):
            runs = (alone[rate, seed].history for seed in (0, 1))
            early = (
                [h["val/loss"] for h in run if "val/loss" in h and h["step"] <= step]
                for run in runs
            )
            return statistics.fmean(map(min, early))

        return mean

    second_round = sorted(RATES, key=by(10))[:2]
    winner = min(second_round, key=by(20))
    ends = dict.fromkeys(RATES, 10) | dict.fromkeys(second_round, 20) | {winner: 60}

    grid = [f"optimizer.lr={','.join(map(str, RATES))}", "seed=0,1", "halving.first_step=10"]
    output = start(*HALVING, *grid, "launcher.parallel=3").ends().output
    assert statuses() == {
        f"optimizer.lr-{rate}_seed-{seed}": ("finished" if rate == winner else "pruned", ends[rate])
        for rate, seed in alone
    }
    assert "pruned 6 of 8 trials, and saved 280 of 480 steps" in output
    for seed in (0, 1):
        assert_same_run(f"sweep/optimizer.lr-{winner}_seed-{seed}", alone[winner, seed].folder)

    before = contents("sweep")
    start(*HALVING, *grid).ends()
    assert contents("sweep") == before

    pruned = f"sweep/optimizer.lr-{RATES[0]}_seed-1"
    start(*TRAIN, "--config-dir", TINY[1], f"resume={pruned}").ends()
    assert_same_run(pruned, alone[RATES[0], 1].folder)


@pytest.mark.thorough
def test_a_pause_between_validations_sways_neither_a_plateau_nor_the_best_checkpoint(start):
    settings = ["trainer.gpus=2", "schedule=plateau", "schedule.patience=1", "+early_stop=accuracy"]
    start(*HALVING, *settings, "optimizer.lr=0,1e-9,0.02", "halving.first_step=3").ends()
    assert sorted(step for _, step in statuses().values())[:2] == [3, 6]
    assert float(table()[0]["val/accuracy"]) < 0.6  # a pruned trial shows what it was judged by
    start(*TRAIN, *TINY, *settings, "run_dir=alone").ends()
    assert_same_run("sweep/optimizer.lr-0.02", "alone")


@pytest.mark.thorough
def test_a_kill_changes_no_decision_and_a_setting_that_diverges_is_out(start, unbroken):
    grid = ["optimizer.lr=0.02,1e-5,1e30", "halving.first_step=10", "halving.factor=3"]
    done = start(*HALVING, *grid, fault={"what": "kill", "step": 9, "once": True}).ends(1)
    assert len(done.notes("fault")) == 1 and "1 of the trials failed" in done.output
    assert [status for status, _ in statuses().values()] == ["finished", "pruned", "failed"]
    assert_same_run("sweep/optimizer.lr-0.02", unbroken(1))


@pytest.mark.lengthy
def test_no_choice_is_made_before_every_trial_has_its_score(start):
    words = [*HALVING, "optimizer.lr=1e-5,0.02", "halving.first_step=10"]
    assert "not yet at step 10" in start(*words, "trainer.max_time=0.001s").ends().output
    assert {status for status, _ in statuses().values()} == {"interrupted"}
    start(*words).ends()
    judged = summary("sweep/optimizer.lr-1e-05")

    # As after a kill between the save and the score.
    shutil.copytree("sweep/optimizer.lr-1e-05", "before")
    path = Path("sweep/optimizer.lr-1e-05/summary.json")
    path.write_text(path.read_text().replace("scores_at_pauses", "lost"))
    start(*words).ends()
    again = summary("sweep/optimizer.lr-1e-05")
    assert (again["step"], again["scores_at_pauses"]) == (10, judged["scores_at_pauses"])
    assert load_run("sweep/optimizer.lr-1e-05").history == load_run("before").history


@pytest.mark.lengthy
def test_optunas_trials_run_side_by_side_and_are_pruned(start):
    search = [
        "sweep=optuna",
        "optimizer.lr=tag(log, interval(1e-6, 0.1))",
        "hydra.sweeper.n_trials=6",
    ]
    words = [*TRAIN, *TINY, *search, "halving.first_step=20", "run_dir=sweep"]
    start(*words, "launcher.parallel=2").ends()
    rows = table()
    scores = [
        min(h["val/loss"] for h in load_run(f"sweep/{row['trial']}").history[:6] if "val/loss" in h)
        for row in rows
    ]
    for number, row in enumerate(rows):
        so_far = sorted(scores[: number // 2 * 2 + 2])
        goes_on = scores[number] in so_far[: math.ceil(len(so_far) / 3)]
        assert row["status"] == ("finished" if goes_on else "pruned")
    best = OmegaConf.load("sweep/optimization_results.yaml").best_value
    assert len(rows) == 6 and best == min(float(row["val/loss"]) for row in rows)

    start(*words, "launcher.parallel=3").ends()
    assert table() == rows
