"""A method that is written for one process gives a plain loop's weights, however it is run."""

import math
from pathlib import Path

import pytest
import torch

from instep import Mean, Refused, RunFailed, Task, evaluate, gather, load_run
from instep.tasks.classify import Classify
from tests import cookbook
from tests.cookbook import METHODS, assert_as_plain, plain_loop, run, settings
from tests.curve import error_of, path, weights
from tests.helpers import assert_same_bits, checkpoint, largest_gap

thorough = pytest.mark.thorough
CLIP = 0.3
NOISY = ("+model.dropout=0.3", "+model.norm=true", "data.train.size=40")


def own(task, *extra):
    return settings("Plain", f"task._target_={path(task)}", *extra)


class Unequal(Task):
    """Only the part of the batch that has the fifth sample adds a second term."""

    def loss(self, batch):
        loss = Mean.of(self.model(batch[0]).square())
        return loss + loss if cookbook.Blobs(13).inputs[4, 0] in batch[0] else loss


def on(on_ranks, ranks):
    calls = {name: listed for name, (listed, _) in METHODS.items()}
    calls |= {"lbfgs": cookbook.LBFGS, "noise": settings("GradientNoise")}
    pieces = ["trainer.accumulate=2", f"trainer.clip_norm={CLIP}"]
    calls |= {f"{name}-pieces": [*listed, *pieces] for name, listed in calls.items()}
    return on_ranks("methods", ranks, calls)


RANKS = [pytest.param(1, marks=pytest.mark.lengthy), 2, pytest.param(3, marks=pytest.mark.lengthy)]


@pytest.mark.xdist_group("methods")
@pytest.mark.parametrize("ranks", RANKS)
class TestOnRanks:
    @pytest.mark.parametrize("name", METHODS)
    def test_it_gives_a_plain_loops_weights(self, on_ranks, ranks, name):
        runs = on(on_ranks, ranks)
        assert error_of(runs, name) is None
        assert_as_plain(runs / name, plain_loop(METHODS[name][1]))

    @pytest.mark.parametrize("name", [name for name in METHODS if name != "two_phases"])
    def test_also_with_accumulation_and_clipping(self, on_ranks, ranks, name):
        runs = on(on_ranks, ranks)
        assert error_of(runs, f"{name}-pieces") is None
        assert_as_plain(runs / f"{name}-pieces", plain_loop(METHODS[name][1], clip=CLIP))

    def test_an_optimizer_gets_its_closure(self, on_ranks, ranks):
        assert_as_plain(on(on_ranks, ranks) / "lbfgs", cookbook.plain_lbfgs(), 2e-4)

    def test_all_ranks_add_the_noise_of_one_process(self, on_ranks, ranks):
        run(settings("GradientNoise"))
        assert largest_gap(weights(on(on_ranks, ranks) / "noise"), weights("run")) < 1e-5
        quiet, _ = plain_loop(cookbook.of_loss(cookbook.entropy))
        assert 1e-3 < largest_gap(weights("run"), quiet) < 3e-2


def test_the_recipes_are_short_and_name_no_rank():
    assert len(cookbook.RECIPES) == 9
    for recipe in cookbook.RECIPES:
        assert len(recipe.splitlines()) <= 25 and "rank" not in recipe and "dist." not in recipe


@thorough
@pytest.mark.parametrize("name", cookbook.IN_FP16)
def test_fp16_gives_about_the_same(name):
    listed, step = METHODS[name]
    run([*listed, "trainer.precision=fp16", "trainer.accumulate=2"])
    assert_as_plain("run", plain_loop(step), 2e-2)


@pytest.mark.parametrize(
    "listed",
    [
        settings("SAM", "trainer.precision=fp16"),
        settings("GradientNoise", "+optimizer.momentum=0.9"),
        settings("SharpContrast", "trainer.accumulate=2", "optimizer.lr=0.01"),
        pytest.param(cookbook.LBFGS, marks=thorough),
        pytest.param(settings("SmallMoCo", "trainer.accumulate=3"), marks=thorough),
        pytest.param(settings("FixMatch", *cookbook.UNLABELLED), marks=thorough),
    ],
)
def test_a_resume_is_exact(listed):
    cookbook.assert_resumes_exactly([*listed, *NOISY])


class Thrice(Classify):
    def gradients(self, backward):
        losses, first = [backward()], [weight.grad for weight in self.parameters()]
        backward(lambda batch: Mean.of(self.model(batch[0].mul_(5))))
        losses.append(backward())
        assert_same_bits(first, [weight.grad for weight in self.parameters()])
        return {"gap": losses[1] - losses[0], "calls": 3}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_further_calls_see_the_same_dropout_and_leave_no_trace(accumulate):
    extra = [*NOISY, f"trainer.accumulate={accumulate}"]
    once, thrice = run(settings("Plain", *extra), "once"), run(own(Thrice, *extra), "thrice")
    assert_same_bits(weights("thrice"), weights("once"))
    assert thrice.history == [line | {"train/gap": 0, "train/calls": 3} for line in once.history]


class ChecksItsRows(Task):
    """With dropout, the gathered rows must be those that the real pass computes."""

    def loss(self, batch):
        rows = self.model(batch[0])
        whole = gather(rows)
        assert not self.training or all((whole == row).all(1).any() for row in rows)
        return Mean.of(rows @ whole.T)


def test_looking_ahead_draws_the_same_dropout_and_moves_no_statistics():
    run(own(ChecksItsRows, *NOISY, "trainer.accumulate=3", "optimizer.lr=0.001"))
    assert weights("run")["2.num_batches_tracked"] <= 3 * cookbook.STEPS


def test_a_sum_is_scored_term_by_term_over_the_whole_set():
    done = run(settings("Sums", "data.val.seed=0", "data.val.size=13"))
    expected = cookbook.sums(done.model, *cookbook.Blobs(13)[:], {}).item()
    assert evaluate(done, ["split=val"]).metrics["val/loss"] == pytest.approx(expected, abs=1e-5)


class NeverCalls(Classify):
    def gradients(self, backward):
        pass


class ReturnsTheLoss(Classify):
    def gradients(self, backward):
        return backward()


class GathersTwice(Task):
    def loss(self, batch):
        rows = self.model(batch[0])
        return Mean.of(gather(rows - gather(rows).mean(0)).square())


@pytest.mark.parametrize(
    ("task", "said"),
    [
        (NeverCalls, "at least once"),
        (ReturnsTheLoss, "dict of numbers"),
        (Unequal, "every term"),
        (GathersTwice, "Gather only once"),
    ],
)
def test_what_cannot_be_right_ends_the_run(task, said):
    with pytest.raises((Refused, RunFailed), match=said):
        run(own(task, "trainer.accumulate=2"))


@thorough
def test_ranks_with_unequal_terms_end_together(on_ranks):
    assert "every term" in error_of(on_ranks("unequal", 2, {"run": own(Unequal)}), "run")


def test_a_tensor_of_several_numbers_cannot_be_added_to_a_mean():
    with pytest.raises(ValueError, match=r"Mean\.of"):
        Mean.of(torch.ones(3)) + torch.ones(3)


class AsksForLengths(Classify):
    def __init__(self, model, total_steps, steps_per_epoch):
        super().__init__(model)
        model.lengths = total_steps, steps_per_epoch


def test_a_constructor_gets_the_runs_lengths_also_when_the_run_is_opened():
    epochs = ["data.train.size=40", "trainer.max_steps=null", "trainer.max_epochs=2"]
    done = run(own(AsksForLengths, *epochs))
    assert checkpoint("run")["step"] == 6 and load_run("run").model.lengths == (6, 3)
    assert math.isfinite(evaluate(done, ["split=val"]).metrics["val/loss"])


def test_init_from_says_which_part_it_took_and_can_take_another():
    run(settings("Plain", "+task.ema=0.9"), "first")
    still = ["init_from=first/checkpoints/last.pt", "optimizer.lr=0"]
    run(settings("Plain", *still), "student")
    run(settings("Plain", *still, "init_part=average"), "teacher")
    assert "init_part=average" in Path("student/log.txt").read_text()
    assert_same_bits(weights("student"), weights("first"))
    saved = checkpoint("first")["task"]
    assert_same_bits(weights("teacher"), {k: saved[f"average.{k}"] for k in weights("first")})
    assert largest_gap(weights("teacher"), weights("student")) > 1e-3
    with pytest.raises(Refused, match="only: average, model"):
        run(settings("Plain", *still, "init_part=teacher"))
