"""Sharded checkpoints keep the promises of whole ones, also when things go wrong."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest
import torch

from instep import Refused, evaluate, fit, load_config, load_run
from instep.engine import weights
from instep.utils import checkpoint_file
from tests import curve
from tests.engine.test_checkpoints import cut_short, flip_a_byte
from tests.extras.fsdp.sharded import FSDP
from tests.helpers import (
    CONF,
    EVAL,
    assert_same_bits,
    assert_same_run,
    checkpoint,
    largest_gap,
    scores_on,
    summary,
)

pytestmark = [pytest.mark.thorough, pytest.mark.xdist_group("fsdp-checkpoints")]

# Dropout, BatchNorm, augmentation and AdamW. It saves at steps 7, 10, 14, 20, 21 and 24.
SETTINGS = [FSDP, "trainer.max_steps=24"]
RUN = ["experiment=tiny", *SETTINGS]
# No noise, so that any number of ranks must agree. The CNN's weights are channels-last.
CALM = ["model.width=4", "model.hidden=9", "model.dropout=0", "trainer.eval_samples=40"]
CALM += ["trainer.device=cpu", "logger=none", "schedule=constant", "trainer.max_steps=4"]
CALM += ["data.batch_size=8", "trainer.val_every=2"]


def failing_at(step):
    return {"overrides": RUN, "fault": {"what": "raise", "step": step}}


@pytest.fixture
def runs(on_ranks):
    ddp, half = "trainer.strategy=ddp", "trainer.max_steps=2"
    calls = {"unbroken": RUN, "at_14": failing_at(16), "broken": failing_at(16), "./broken": RUN}
    calls |= {
        "ddp": [*CALM, ddp],
        "to_ddp": [*CALM, FSDP, half],
        "./to_ddp": [*CALM, ddp],
        "to_fsdp": [*CALM, ddp, half],
        "./to_fsdp": [*CALM, FSDP],
    }
    return on_ranks("fsdp-checkpoints", 2, calls)


def shard_folders(run):
    return sorted(int(path.name[:8]) for path in Path(run, "checkpoints/shards").iterdir())


def listed_steps(run):
    names = (path.name for path in Path(run, "checkpoints").glob("*.pt"))
    return sorted({checkpoint(run, name)["step"] for name in names})


def test_a_resume_on_the_same_ranks_gives_the_same_bits(runs):
    assert "Resuming at step 14" in (runs / "broken/log.txt").read_text()
    assert_same_run(runs / "broken", runs / "unbroken")
    assert summary(runs / "broken")["weights_hash"] == summary(runs / "unbroken")["weights_hash"]


def test_each_rank_writes_safetensors_and_only_listed_shards_stay(runs):
    run = runs / "unbroken"
    small = torch.load(run / "checkpoints/last.pt", weights_only=True)
    folder = run / "checkpoints" / small["shards"]["folder"]
    assert sorted(path.name[:11] + path.suffix for path in folder.iterdir()) == [
        f"shard-0000{rank}.safetensors" for rank in (1, 2)
    ]
    assert not torch.is_tensor(small["model"]["0.weight"])
    assert shard_folders(run) == listed_steps(run)
    assert summary(run)["weights_hash"] == weights.short_hash(checkpoint(run))


@pytest.mark.parametrize("name", ["to_ddp", "to_fsdp"])
def test_a_run_can_change_its_strategy_at_a_resume(runs, name):
    assert curve.error_of(runs, name) is None
    ours, theirs = checkpoint(runs / name), checkpoint(runs / "ddp")
    assert ours["format"] == {"to_ddp": 1, "to_fsdp": 2}[name]
    assert largest_gap(ours["model"], theirs["model"]) < 1e-5
    moments = [each["phases"][0]["optimizer"] for each in (ours, theirs)]
    torch.testing.assert_close(*moments, atol=1e-5, rtol=1e-3)


def test_one_process_opens_it_in_every_way(runs):
    run, best = runs / "unbroken", checkpoint(runs / "unbroken", "best.pt")["model"]
    assert_same_bits(dict(load_run(run).model.state_dict()), best)
    own = scores_on("test", summary(run)["metrics"])
    assert evaluate(run, ["run_dir=scores"]).metrics == pytest.approx(own, rel=1e-6)
    started = ["experiment=tiny", f"init_from={run}", "trainer.max_steps=1", "optimizer.lr=1e-30"]
    fit(load_config([*started, "run_dir=tuned"], CONF))
    assert_same_bits(checkpoint("tuned")["model"]["0.weight"], best["0.weight"])


def test_eval_shards_it_on_three_ranks(runs, start):
    start(*EVAL, f"ckpt={runs / 'unbroken'}", "trainer.gpus=3", "run_dir=scores").ends()
    own = scores_on("test", summary(runs / "unbroken")["metrics"])
    assert summary("scores")["metrics"] == pytest.approx(own, rel=1e-6)


@pytest.mark.parametrize("ranks", [1, 3])
def test_another_number_of_ranks_reads_the_same_state(runs, tiny, ranks):
    shutil.copytree(runs / "at_14", "run")
    before = checkpoint("run")
    # One step without any effect, so what is saved is what was read.
    still = ["optimizer.lr=1e-30", "optimizer.betas=[0.9999999999,0.9999999999]"]
    tiny(FSDP, f"trainer.gpus={ranks}", "trainer.max_steps=15", *still).ends()
    after = checkpoint("run")
    assert_same_bits(after["model"]["0.weight"], before["model"]["0.weight"])
    for key in ("exp_avg", "exp_avg_sq"):
        moments = ([s[key] for s in c["phases"][0]["optimizer"].values()] for c in (after, before))
        torch.testing.assert_close(*moments, atol=1e-7, rtol=1e-5)


def test_a_branch_outlives_the_run_that_it_came_from(runs):
    shutil.copytree(runs / "at_14", "source")
    words = ["resume=source/checkpoints/last.pt", "trainer.gpus=1", "trainer.max_steps=15"]
    fit(load_config([*words, "run_dir=branch"]))
    shutil.rmtree("source")
    kept = [checkpoint_file.read(path) for path in Path("branch/checkpoints").glob("*.pt")]
    assert {each["format"] for each in kept} == {1, 2}


def a_shard_of(run, name="last.pt"):
    return checkpoint_file.shards_of(Path(run, "checkpoints", name))[-1]


@pytest.mark.parametrize("damage", [cut_short, flip_a_byte, os.remove])
def test_a_damaged_or_missing_shard_is_named_and_never_read(runs, damage):
    shutil.copytree(runs / "unbroken", "run")
    damage(shard := a_shard_of("run", "best.pt"))
    with pytest.raises(Refused, match=f"its shard .*{shard.name} is"):
        load_run("run").model.eval()


def test_a_shard_that_goes_while_it_is_read_leaves_no_gap(runs):
    shutil.copytree(runs / "unbroken", "run")
    saved = checkpoint_file.read(Path("run/checkpoints/last.pt"))
    a_shard_of("run").unlink()
    with pytest.raises(Refused, match="cannot be read"):
        saved["model"]["0.weight"].clone()


@pytest.mark.parametrize("damage", [flip_a_byte, os.remove])
def test_a_resume_sets_such_a_checkpoint_aside_for_the_one_before(runs, tiny, damage):
    shutil.copytree(runs / "at_14", "run")
    shutil.copy("run/checkpoints/previous.pt", "run/checkpoints/mine.pt")
    damage(shard := a_shard_of("run"))
    output = tiny(*SETTINGS, "trainer.gpus=2").ends().output
    assert shard.name in output and "Resuming at step 10," in output
    assert_same_run("run", runs / "unbroken")
    assert any(shard.parent.iterdir()) and checkpoint("run", "mine.pt")["step"] == 10


@pytest.mark.parametrize(
    ("fault", "status", "message", "step"),
    [
        ({"what": "die while saving", "step": 14}, 1, "Rank 1 .* died", 10),
        ({"what": "full disk", "step": 14}, 1, "step 14 could not be saved.*File too large", 10),
        ({"what": "kill", "step": 16}, 1, "Rank 1 .* died", 14),
        ({"what": "nan", "step": 16}, 1, "step 16", 14),
        ({"what": "sleep", "step": 16}, 1, "(?s)Rank 1 on .* did not arrive.*sleep_for_ever", 14),
        ({"what": "terminate", "step": 16}, 128 + signal.SIGTERM, "resume=", None),
    ],
    ids=lambda value: value["what"] if isinstance(value, dict) else "",
)
def test_a_fault_on_one_rank_ends_all_and_loses_nothing(runs, tiny, fault, status, message, step):
    words = [*SETTINGS, "trainer.gpus=2", "trainer.timeout=4s"]
    failed = tiny(*words, fault=fault | {"rank": 1, "limit": 5000}).ends(status)
    assert re.search(message, failed.output), failed.output
    assert checkpoint("run")["step"] == step if step else checkpoint("run")["step"] >= 16
    if fault["step"] == 14:
        assert 14 in shard_folders("run") and 14 not in listed_steps("run")
    if fault["what"] in ("die while saving", "terminate"):
        tiny(*SETTINGS, "trainer.gpus=2").ends()
        assert_same_run("run", runs / "unbroken")
        assert shard_folders("run") == listed_steps("run")
