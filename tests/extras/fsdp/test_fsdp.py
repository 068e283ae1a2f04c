"""`trainer.strategy=fsdp`: the same task gives the same numbers."""

import re
from itertools import islice

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from instep import Plan, Refused, Task, fit, load_config, load_run
from instep.extras.fsdp import blocks
from instep.runner.build import rehearse
from instep.runner.config import resolve
from instep.utils import host, seeding
from tests import curve, kit
from tests.conformance import test_conformance as conformance
from tests.extras.fsdp import sharded
from tests.extras.fsdp.sharded import FSDP, deep
from tests.helpers import (
    CONF,
    assert_same_run,
    can_use,
    checkpoint,
    largest_gap,
    needs,
    read_notes,
    summary,
    usable,
)
from tests.nccl import by_hand, two_ranks

SKIPS = can_use(["trainer.skip_nonfinite=1"])

pytestmark = pytest.mark.xdist_group("fsdp")

LONG = ["trainer.max_steps=50", "trainer.val_every=25", "data.train.noisy=false"]
CLIP = 0.5
MEDDLES = f"+callbacks.meddles={{_target_:{curve.path(sharded.Meddles)},every:3}}"
# Each of these must give what DDP gives on the same ranks.
LIKE_DDP = {
    "phases": deep("trainer.clip_norm=0.5", task=sharded.TwoPhases),
    "callback": deep(MEDDLES),
    "generates": deep("data.eval_batch_size=7", task=sharded.Generates),
    "one_batch": deep("data.eval_batch_size=200", task=sharded.Generates),
    "too_large": deep("data.eval_batch_size=40", "+task.room=0", task=sharded.Generates),
    "recompute": deep(*usable("trainer.recompute=true"), task=sharded.Generates),
    "fp16": deep("trainer.precision=fp16", "trainer.clip_norm=0.5"),
    "bf16": deep("trainer.precision=bf16"),
    "batch_norm": ["experiment=tiny", "trainer.max_steps=10", "optimizer=sgd", FSDP],
    "recurrent": deep(task=sharded.ReadsMarks, model=sharded.Recurrent),
    "scalar_first": deep("trainer.precision=fp16", "optimizer=adamw", model=sharded.Recurrent),
    "writes": deep("+task.how=harmless", task=sharded.WritesToShards),
    "whole_build": deep(model=sharded.NeedsItsValues),
    "all_skip": deep(
        *("+task.how=all skip", "+task.step=3", "trainer.find_unused_parameters=true"),
        task=sharded.Misbehaves,
    ),
    "nan": deep("optimizer=adamw", *usable("trainer.skip_nonfinite=1"), task=sharded.TwoPhases),
}
RESUMED = ["lazy", "lookahead", "hoarder"]  # of tests/conformance, with state in unusual places
FAILURES = {
    "skips": "Rank 0 needs the weights of model.blocks.1.\n  Rank 1 needs the weights of model.bl",
    "stale": "uses model.head.weight through a reference from before FSDP",
    "clamps": "FSDP would lose the change.*\n  model.head.weight",
    "rebinds": "FSDP would lose the change.*\n  model.head.weight",
    "reaches in": r"(?s)model.blocks\[0\].up.*fsdp_blocks",
    "penalty": "uses model.blocks.0.up.weight outside the forward",
    "autograd": "calls backward.. or torch.autograd.grad",
    "hook": "a hook on a weight would never be called.*\n  model.head.weight",
    "dtypes": "one dtype for the trained weights of model.blocks.0",
}
LOST_WRITES = {
    "assigns data": "weight.copy_(",
    **dict.fromkeys(["zeroes a row", "sets a row", "scales rows"], "weight.mul_(mask)"),
}


@pytest.fixture
def on_three(on_ranks):
    calls = {
        "plain": deep(*LONG),
        "pieces": deep(*LONG, "trainer.accumulate=2", f"trainer.clip_norm={CLIP}"),
        "held": deep("trainer.max_steps=2", "optimizer=adamw", task=sharded.CountsBytes),
        "experts": deep(model=sharded.Experts),
    }
    return on_ranks("fsdp", 3, calls)


@pytest.fixture
def runs(on_ranks):
    calls = {}
    for name, words in LIKE_DDP.items():
        fault = {"what": "nan", "rank": 1, "step": 4} if name == "nan" and SKIPS else {}
        calls[name] = {"overrides": words, "fault": fault}
        calls[f"{name}-ddp"] = {"overrides": [*words, "trainer.strategy=ddp"], "fault": fault}
    calls |= {how: deep(f"+task.how={how}", task=sharded.Misbehaves) for how in FAILURES}
    calls |= {how: deep(f"+task.how={how}", task=sharded.WritesToShards) for how in LOST_WRITES}
    for name, words in conformance.calls(RESUMED).items():
        calls[name] = [*words, FSDP]
    return on_ranks("fsdp", 2, calls)


def plain_loop(clip=None):
    """One process, whole batches, and the weights that DDP would start from."""
    seeding.seed_all("model", 0)
    model, points = sharded.Deep(), kit.Points(211)
    settings = dict(load_config(deep(), CONF).optimizer)
    del settings["_target_"]
    optimizer = torch.optim.SGD(model.parameters(), **settings)
    for indices in islice(Plan(0, 16, 16).train_indices(211, 0), 50):
        indices = torch.as_tensor(indices)
        counts = (indices % 4 == 0) * (indices % 7 + 1)
        logits = model(points.points[indices])
        losses = F.cross_entropy(logits, points.targets[indices], reduction="none")
        optimizer.zero_grad()
        ((losses * counts).sum() / counts.sum().clamp_min(1)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model


def assert_matches_the_plain_loop(folder, clip=None):
    model, val, saved = plain_loop(clip), kit.Points(101, seed=1), checkpoint(folder)
    assert saved["format"] == 2 and largest_gap(saved["model"], model.state_dict()) < 1e-5
    loss = F.cross_entropy(model(val.points), val.targets).item()
    scores = saved["validations"][50]
    assert scores["val/loss"] == pytest.approx(loss, abs=1e-5)
    assert (scores["val/samples"], scores["val/distinct"], scores["val/in_order"]) == (101, 101, 1)


@pytest.mark.parametrize(("name", "clip"), [("plain", None), ("pieces", CLIP)])
def test_fifty_steps_with_uneven_slices_and_counts_match_a_plain_loop(on_three, name, clip):
    assert curve.error_of(on_three, name) is None
    assert_matches_the_plain_loop(on_three / name, clip)
    assert "FSDP shards 3 blocks" in (on_three / name / "log.txt").read_text()


class Drifts(kit.Weighted):
    def after_step(self):
        self.model.head.weight.to_local().add_(kit.rank())


@pytest.mark.lengthy
def test_two_copies_of_two_shards_match_a_plain_loop_and_cannot_drift_apart(on_ranks):
    hybrid = [*LONG, "trainer.shard_ranks=2"]
    calls = {
        "whole": deep(*hybrid, f"trainer.clip_norm={CLIP}"),
        "short": deep(*hybrid, "trainer.max_steps=4"),
        "half": deep(*hybrid, "trainer.max_steps=2"),
        "./half": deep(*hybrid, "trainer.max_steps=4"),
        "drifts": deep(*hybrid, "trainer.max_steps=2", task=Drifts),
    }
    runs = on_ranks("hybrid", 4, calls)
    assert_matches_the_plain_loop(runs / "whole", CLIP)
    assert "over 2 ranks" in (runs / "whole/log.txt").read_text()
    assert largest_gap(*(checkpoint(runs / name)["model"] for name in ("half", "short"))) == 0
    assert "copies of the model have drifted apart" in curve.error_of(runs, "drifts")


@pytest.mark.thorough
@pytest.mark.parametrize("name", LIKE_DDP)
def test_a_run_gives_ddps_weights_and_metrics(runs, name):
    assert curve.error_of(runs, name) is None and curve.error_of(runs, f"{name}-ddp") is None
    ours, theirs = checkpoint(runs / name), checkpoint(runs / f"{name}-ddp")
    assert (ours["format"], theirs["format"]) == (2, 1) and "shards" not in theirs
    tolerance = {"bf16": 2e-2, "fp16": 2e-3, "scalar_first": 2e-3}.get(name, 1e-5)
    for part in ("model", "task"):
        torch.testing.assert_close(ours[part], dict(theirs[part]), rtol=0, atol=tolerance)
    ours, theirs = load_run(runs / name), load_run(runs / f"{name}-ddp")
    for line, other in zip(ours.history, theirs.history, strict=True):
        assert line == pytest.approx(other, abs=10 * tolerance)
    assert ours.metrics == pytest.approx(theirs.metrics, abs=10 * tolerance)


@pytest.mark.thorough
@pytest.mark.parametrize("name", RESUMED)
def test_other_peoples_code_gives_its_plain_loops_result_and_resumes_exactly(runs, name):
    conformance.test_a_run_gives_the_plain_loops_result(runs, name)
    conformance.test_a_resumed_run_is_the_unbroken_one(runs, name)


@pytest.mark.thorough
def test_the_cases_are_what_they_claim(runs):
    for name, kind in (("generates", "Parameter"), ("too_large", "_Absent")):
        assert {note["kind"] for note in read_notes(runs / f"{name}-notes", "kind")} == {kind}
    assert {note["rank"] for note in read_notes(runs / "one_batch-notes", "kind")} == {0}
    assert not SKIPS or summary(runs / "nan")["skipped"]["steps"] == [4]
    assert "in Python" not in (runs / "recurrent/log.txt").read_text()
    assert "Every rank builds the whole model" in (runs / "whole_build/log.txt").read_text()


def test_only_rank_0_builds_the_weights_and_then_no_rank_holds_any_whole(on_three):
    built = read_notes(on_three / "held-notes", "built")
    assert {note["rank"] for note in built if not note["hollow"]} == {0}
    held = read_notes(on_three / "held-notes", "held")
    assert len(held) == 6 and all(note["share"] < 0.45 and not note["whole"] for note in held)


@pytest.mark.thorough
@pytest.mark.parametrize("how", FAILURES)
def test_what_fsdp_would_get_wrong_fails_by_name(runs, how):
    assert re.search(FAILURES[how], curve.error_of(runs, how))


@pytest.mark.thorough
@pytest.mark.parametrize("how", LOST_WRITES)
def test_a_change_that_would_not_reach_the_shard_is_named(runs, how):
    error = curve.error_of(runs, how)
    assert LOST_WRITES[how] in error and "in after_step" in error


def test_ranks_that_use_other_weights_of_the_same_size_are_named(on_three):
    error = curve.error_of(on_three, "experts")
    assert "no gradient for model.experts.1.weight" in error
    assert "no gradient for model.experts.0.weight" in error


@pytest.mark.thorough
def test_a_rank_that_starts_to_skip_a_block_later_is_named_at_once(tiny):
    words = deep("+task.how=one skips", "+task.step=4", task=sharded.Misbehaves)
    output = tiny(*words[1:], "trainer.gpus=2").ends(1).output
    assert output.count("In step 4, the loss skips modules on some ranks only") == 1
    assert "Rank 1 needs the weights of model.blocks.2" in output


def test_on_a_cpu_the_whole_weights_must_fit_within_the_jobs_limit(monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 1000)
    assert 0 < sharded.REAL_ROOM(torch.device("cpu")) < 1000


def test_a_change_to_weights_that_do_not_fit_is_named(tiny):
    words = deep("+task.room=0", task=sharded.ChangesInValidation)
    assert "cannot change model.head.weight" in tiny(*words[1:], "trainer.gpus=2").ends(1).output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        pytest.param(
            ["trainer.slices=4"], "cannot be combined with trainer.slices", marks=needs("slices")
        ),
        (["trainer.sync_batchnorm=true"], "cannot be combined with trainer.sync_batchnorm"),
        (["trainer.gpus=3", "trainer.shard_ranks=2"], "Choose a divisor of 3"),
        (["trainer.strategy=zero"], "fsdp"),
    ],
)
def test_what_cannot_work_is_refused_before_launch(words, message):
    with pytest.raises(Refused, match=message):
        fit(load_config([*deep(*words), "run_dir=run"], CONF))


def huge():
    return nn.Sequential(*(nn.Linear(2**13, 2**13) for _ in range(1000)))  # 268 GB


def sparse():
    return nn.Embedding(5, 5, sparse=True)


def test_the_check_before_a_submission_builds_no_weights(capsys):
    def check(model):
        rehearse(resolve(load_config([*deep(model=model), "run_dir=run"], CONF)))

    check(huge)
    assert "could not be tried" not in capsys.readouterr().err
    with pytest.raises(Refused, match="sparse gradients"):
        check(sparse)


# ---- Blocks


def found_in(model):
    return [name.removeprefix("model.") for name in blocks.to_shard(Task(model))]


def test_blocks_are_found_in_torchvisions_models_and_hugging_faces():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    with torch.device("meta"):
        assert found_in(LlamaForCausalLM(LlamaConfig(**sizes))) == [
            f"model.layers.{number}" for number in (0, 1)
        ]
        resnet = [f"layer{layer}.{number}" for layer in (1, 2, 3, 4) for number in (0, 1)]
        assert found_in(torchvision.models.resnet18()) == resnet
        assert len(found_in(torchvision.models.vit_b_16())) == 12
        assert found_in(nn.Sequential(nn.Linear(2048, 2048), nn.Linear(2048, 2))) == ["0"]


def test_a_block_that_shares_a_weight_is_none_and_a_model_can_name_its_own():
    model = sharded.Deep()
    model.blocks[2].up.weight = model.blocks[1].up.weight
    assert found_in(model) == ["blocks.0"]
    model.fsdp_blocks = lambda: [model.blocks[0], model.head, model.blocks[0].up]
    assert found_in(model) == ["blocks.0.up", "blocks.0", "head"]
    for wrong, reason in ((model.blocks, "no forward"), (model.exit, "shares a weight with")):
        model.fsdp_blocks = lambda wrong=wrong: [wrong]
        with pytest.raises(Refused, match=reason):
            found_in(model)


# ---- On a GPU


@pytest.mark.cuda
@pytest.mark.parametrize("room", ["null", 0])
def test_two_nccl_ranks_match_the_plain_loop_and_resume_exactly(start, room):
    words = ["--config-dir", CONF, *deep(*LONG, f"trainer.clip_norm={CLIP}", task=OnAGPU)]
    words += [f"+task.room={room}", "trainer.device=cuda", "trainer.precision=fp32"]
    words.append("trainer.deterministic=true")
    for extra in (["run_dir=whole"], ["run_dir=run", "trainer.max_time=0.001s"], ["run_dir=run"]):
        for node in two_ranks(start, by_hand(*words, *extra)):
            node.ends()
    assert largest_gap(checkpoint("whole")["model"], plain_loop(CLIP).state_dict()) < 1e-2  # TF32
    assert_same_run("run", "whole")


@pytest.mark.cuda
def test_two_nccl_ranks_train_an_lstm_whose_weights_cudnn_would_move(start):
    words = ["--config-dir", CONF, *deep(model=sharded.Recurrent), "trainer.device=cuda"]
    for strategy in ("ddp", "fsdp"):
        own = [f"trainer.strategy={strategy}", f"run_dir={strategy}", "trainer.precision=fp32"]
        for node in two_ranks(start, by_hand(*words, *own)):
            node.ends()
    assert largest_gap(checkpoint("fsdp")["model"], checkpoint("ddp")["model"]) < 1e-4


class OnAGPU(sharded.Generates):
    def score(self, rows):
        return {"probe": self.model(self.steps_done.new_ones(1, 8).float()).sum()}


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_two_nccl_ranks_give_ddps_loss_with_a_moving_average_and_adamw(start, precision):
    words = ["task.ema=0.9", "trainer.max_steps=30", "trainer.clip_norm=1", "logger=none"]
    words += [
        f"trainer.precision={precision}",
        *usable("trainer.skip_nonfinite=1"),
        "model.dropout=0",
    ]
    for strategy in ("ddp", "fsdp"):
        own = [f"trainer.strategy={strategy}", f"run_dir={strategy}"]
        for node in two_ranks(start, by_hand(*words, *own)):
            node.ends()
    ours, theirs = (summary(name)["metrics"]["val/loss"] for name in ("fsdp", "ddp"))
    assert ours == pytest.approx(theirs, rel=0.05) and checkpoint("fsdp")["format"] == 2
