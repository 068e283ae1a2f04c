"""Every shipped experiment runs unchanged under `trainer.strategy=fsdp`."""

import pytest
import torch
from safetensors.torch import load_file

from instep import load_run
from tests import ROOT, curve
from tests.helpers import assert_same_run, checkpoint, experiments, needs, summary, usable

pytestmark = [pytest.mark.lengthy, pytest.mark.xdist_group("fsdp-examples")]

SHORT = ["trainer.max_steps=4", "trainer.val_every=2", "trainer.eval_samples=12", "logger=none"]
SHORT += ["trainer.device=cpu", "data.batch_size=7", "data.eval_batch_size=4"]
GPT = ["model.layers=2", "model.heads=2", "model.width=16", "data.context=8"]
TEXT = [f"data.root={ROOT / 'README.md'}", *GPT, "task.sample_length=3"]


def settings(home):
    return {"classify": ["model.width=4", "task.ema=0.9", "trainer.clip_norm=1"]} | experiments(
        {
            "gan": ["model.width=4", "trainer.accumulate=2"],
            "retrieval": ["model.width=4"],
            "fashion_fast": ["data=sample", "~data.val_fraction", "model.widths=[4,4,4]"],
            "finetune": ["data=sample", "~data.size", "model.weights=null", "trainer.max_steps=2"],
            "shakespeare": [*TEXT, *usable("optimizer=muon")],
            "shakespeare_gpu": [*TEXT, "trainer.precision=bf16", *usable("trainer.recompute=true")],
            "pretrain": [f"data.root={home}/tokens", *GPT],
            "sft": [
                *(f"model.name={home}/model", f"data.root={home}/pairs.jsonl"),
                *(*usable("trainer.recompute=true"), "optimizer.lr=0.01"),
            ],
        }
    )


NAMES = list(settings(""))
RESUMED = [name for name in ("classify", "gan", "shakespeare", "sft") if name in NAMES]


@pytest.fixture
def runs(on_ranks, once):
    home = once("fsdp-files", lambda folder: None)
    if "sft" in NAMES:
        from tests import language

        home = language.tiny_model(once).parent
    (home / "tokens").mkdir(exist_ok=True)
    for name, count in (("train", 400), ("val", 90)):
        (torch.arange(count) % 50).numpy().astype("uint16").tofile(home / f"tokens/{name}.bin")
    calls = {}
    for name, words in settings(home).items():
        sharded = [*SHORT, *words, "trainer.strategy=fsdp"]
        calls |= {name: sharded, f"{name}-ddp": [*SHORT, *words]}
        if name in RESUMED:
            calls[f"{name}-broken"] = [*sharded, "trainer.max_time=0.001s"]
            calls[f"./{name}-broken"] = sharded
    return on_ranks("fsdp-examples", 2, calls)


@pytest.mark.parametrize("name", NAMES)
def test_an_example_ends_as_under_ddp(runs, name):
    assert curve.error_of(runs, name) is None
    log = (runs / name / "log.txt").read_text()
    assert "Every rank builds" not in log
    assert "FSDP shards 2 blocks" in log or name not in ("shakespeare", "pretrain", "sft")
    ours, theirs = checkpoint(runs / name), checkpoint(runs / f"{name}-ddp")
    assert ours["format"] == 2 and ours.get("left_out") == theirs.get("left_out")
    for part in ("model", "task"):
        torch.testing.assert_close(ours[part], dict(theirs[part]), rtol=0, atol=1e-4)
    expected = summary(runs / f"{name}-ddp")["metrics"]
    assert summary(runs / name)["metrics"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", RESUMED)
def test_an_example_resumes_exactly(runs, name):
    assert "Resuming at step" in (runs / f"{name}-broken/log.txt").read_text()
    assert_same_run(runs / f"{name}-broken", runs / name)


@pytest.mark.skipif("sft" not in NAMES, reason="this project has left the example out")
@needs("frozen_weights")
def test_lora_leaves_the_base_out_and_exports_its_adapter(runs):
    assert all("lora" in name for name in checkpoint(runs / "sft")["model"])
    exports = (load_file(runs / n / "export/adapter_model.safetensors") for n in ("sft", "sft-ddp"))
    torch.testing.assert_close(*exports, rtol=0, atol=1e-4)
    models = (load_run(runs / name).model.state_dict() for name in ("sft", "sft-ddp"))
    torch.testing.assert_close(*models, rtol=0, atol=1e-4)
