"""`experiment=pretrain`, `data=tokens`, and the script that makes its files."""

import json
import math
import os
import pickle
import shutil
import signal
import sys
from collections import Counter
from fractions import Fraction
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from instep import Plan, Refused, evaluate, fit, load_config
from instep.data.tokens import tokens
from instep.data.tokens.mixture import Mixture
from instep.models.gpt import GPT
from instep.runner.jobs.speed import peak_flops
from instep.tasks.pretrain import Pretrain
from scripts import make_tokens
from tests import ROOT, language
from tests.helpers import assert_same_run, contents, wait_for

SMALL = [
    *("experiment=pretrain", "data.context=8", "data.batch_size=6", "logger=none"),
    *("trainer.max_tokens=450", "trainer.val_every=5", "trainer.log_every=2", "trainer.device=cpu"),
]
GPT_SIZE = ["model.layers=1", "model.heads=2", "model.width=16", "model.dropout=0.1"]


def nanogpt(folder, train, val, vocab_size=2000):
    Path(folder).mkdir(parents=True)
    for name, values in (("train", train), ("val", val)):
        np.array(values, np.uint16).tofile(f"{folder}/{name}.bin")
    Path(folder, "meta.pkl").write_bytes(pickle.dumps({"vocab_size": vocab_size, "itos": {0: "a"}}))


def two_sources(root):
    nanogpt(f"{root}/web", range(801), range(900, 981))
    nanogpt(f"{root}/code", range(1000, 1081), range(1500, 1521))


weights = st.lists(st.integers(1, 9) | st.sampled_from([0.1, 0.25, 0.7]), min_size=1, max_size=4)


@given(weights, st.integers(0, 10**12))
def test_the_mixture_is_exact_over_each_period_and_close_at_every_place(weights, periods):
    mixture = Mixture([7] * len(weights), weights)
    period, given_so_far = sum(mixture.weights), Counter()
    shares = [Fraction(str(w)) / sum(Fraction(str(each)) for each in weights) for w in weights]
    for place in range(period):
        source, before = mixture.turn(periods * period + place)
        assert before == periods * period * shares[source] + given_so_far[source]
        given_so_far[source] += 1
        assert abs(given_so_far[source] - (place + 1) * shares[source]) < len(weights)
    assert [given_so_far[n] for n in range(len(weights))] == [period * share for share in shares]


@given(st.lists(st.integers(1, 30), min_size=1, max_size=3), st.integers(0, 9))
def test_each_epoch_of_each_source_visits_each_sample_once(sizes, seed):
    mixture = Mixture(sizes, [1] * len(sizes))
    indices = mixture.indices(range(2 * max(sizes) * len(sizes)), seed).tolist()
    for start, size in zip(mixture.starts, sizes, strict=False):
        own = [index - start for index in indices if start <= index < start + size]
        assert sorted(own[:size]) == sorted(own[size : 2 * size]) == list(range(size))


def test_the_batches_are_the_same_on_any_number_of_ranks_and_from_any_step():
    two_sources("data")
    data = tokens("data", context=8, weights={"web": 2, "code": 1})

    def batches(ranks, start):
        plans = [Plan(0, 6, 1, rank=rank, world_size=ranks) for rank in range(ranks)]
        steps = zip(*(data.splits["train"].train_batches(p, start) for p in plans), strict=True)
        return torch.stack(
            [torch.cat([torch.cat(b, 1) for (b,) in step]) for step in islice(steps, 9 - start)]
        )

    alone = batches(1, 0)
    assert torch.equal(batches(4, 0), alone) and torch.equal(batches(3, 5), alone[5:])
    assert (
        torch.equal(alone[..., 8:], alone[..., :8] + 1)
        and (alone[..., 0] >= 1000).sum(1).tolist() == [2] * 9
    )
    sizes = {name: split.size for name, split in data.splits.items()}
    assert sizes == {"train": 110, "val": 9, "val_code": 3, "val_web": 10}


@pytest.mark.slow
def test_a_mixture_trains_for_so_many_tokens_and_resumes_elsewhere_to_the_same_bits(on_ranks, once):
    root = once("two-sources", two_sources)
    settings = [
        *SMALL,
        *GPT_SIZE,
        f"data.root={root}",
        "data.weights={web:3,code:1}",
        "trainer.slices=2",
    ]
    whole = fit(load_config([*settings, "run_dir=whole"]))
    assert whole.summary["step"] == 10 and "max_tokens" in whole.summary["reason"]
    for name in ("val", "val_web", "val_code"):
        assert whole.metrics[f"{name}/perplexity"] == pytest.approx(
            math.exp(whole.metrics[f"{name}/loss"]), rel=1e-5
        )
    speed = whole.summary["speed"]
    assert speed["tokens_per_second"] == pytest.approx(8 * speed["samples_per_second"], rel=1e-3)

    begun = on_ranks(
        "pretrain", 2, {"run": [*settings, "trainer.max_time=0.001s", "trainer.recompute=true"]}
    )
    shutil.copytree(begun / "run", "run")
    shutil.copytree(root, "moved")
    resumed = fit(
        load_config(["resume=run", "data.root=moved", "trainer.max_time=null", "trainer.gpus=1"])
    )
    assert_same_run("run", "whole")
    assert (
        evaluate(resumed, ["split=val_web"]).metrics["val_web/loss"]
        == whole.metrics["val_web/loss"]
    )
    np.arange(5, 806, dtype=np.uint16).tofile("moved/web/train.bin")
    with pytest.raises(Refused, match="data has changed"):
        fit(load_config(["resume=run", "trainer.max_tokens=999"]))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"weights": {"wbe": 1}}, "Did you mean web"),
        ({"weights": {"web": -1}}, "from 0 up"),
        ({"root": "data/web", "weights": {"web": 1}}, "is one source"),
        ({"root": "."}, "make_tokens.py"),
        ({"vocab_size": 500}, "but the vocabulary has 500"),
    ],
)
def test_bad_token_data_is_refused(options, named):
    two_sources("data")
    with pytest.raises(Refused, match=named):
        tokens(**{"root": "data"} | options)


def test_32_bit_tokens_are_not_taken_for_twice_as_many():
    Path("data").mkdir()
    np.arange(801, dtype=np.uint32).tofile("data/train.bin")
    with pytest.raises(Refused, match="dtype=uint32"):
        tokens("data")
    assert tokens("data", context=8, dtype="uint32").splits["train"].size == 100


@pytest.mark.slow
def test_an_evaluation_takes_new_tokens_of_the_same_tokenizer_only():
    two_sources("data")
    run = fit(load_config([*SMALL, *GPT_SIZE, "data.root=data", "data.weights={web:1}"]))
    nanogpt("new", range(1100, 1181), [])
    assert evaluate(run, ["data.root=new"]).metrics["test/samples"] == 10
    with pytest.raises(Refused, match=r"data\.context=8"):
        evaluate(run, ["data.context=16"])
    Path("new/meta.pkl").write_bytes(pickle.dumps({"vocab_size": 2000, "itos": {0: "b"}}))
    with pytest.raises(Refused, match="its tokenizer_hash is"):
        evaluate(run, ["data.root=new"])


def test_a_meta_file_cannot_run_code():
    nanogpt("data", [1], [1])
    Path("data/meta.pkl").write_bytes(pickle.dumps({"vocab_size": os.getpid}))
    with pytest.raises(Refused, match=r"meta\.pkl was not read"):
        tokens("data")


def test_the_flops_are_those_that_torch_counts():
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.utils.flop_counter import FlopCounterMode

    task, batch = Pretrain(GPT(100, 32, 2, 2, 64), 100, 32), torch.zeros(2, 1, 32, dtype=int)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        task.loss(batch).total.backward()
    assert 32 * task.flops_per_token == pytest.approx(counter.get_total_flops(), rel=0.01)
    cards = ["NVIDIA H100 PCIe", "NVIDIA A100-SXM4-80GB", "NVIDIA L40", "NVIDIA A100 MIG 1g.5gb"]
    assert list(map(peak_flops, cards)) == [756e12, 312e12, None, None]


# ---- The script


@pytest.fixture
def make(once, monkeypatch, capsys):
    model = language.tiny_model(once)

    def make(*words):
        monkeypatch.setattr(sys, "argv", ["", *words, f"--tokenizer={model}"])
        return make_tokens.main(), "".join(capsys.readouterr())

    make.model = model
    return make


def text_in(folder, model):
    from transformers import AutoTokenizer

    numbers = sorted(path.name[-9:] for path in Path(folder).glob("train_*.bin"))
    parts = [
        np.fromfile(f"{folder}/{part}_{n}", np.uint16) for n in numbers for part in ("train", "val")
    ]
    return AutoTokenizer.from_pretrained(model).decode(np.concatenate(parts))


@pytest.mark.slow
@pytest.mark.xdist_group("language")
def test_every_kind_of_file_becomes_its_tokens_and_a_hugging_face_model_trains_on_them(make):
    import pyarrow.parquet
    from transformers import AutoModelForCausalLM

    texts = [f"{row['prompt']}\né{n}" for n, row in enumerate(language.rows(90))]
    Path("in").mkdir()
    language.write_lines("in/a.jsonl", [{"Text": text} for text in texts[:30]])
    pyarrow.parquet.write_table(pyarrow.table({"text": texts[30:60]}), "in/b.parquet", 10)
    Path("in/c.txt").write_text("\n".join(texts[60:]), "utf-8-sig", newline="\r\n")
    for workers in (1, 2):
        assert make("in", f"--out={workers}", "--shard-mib=0.0005", f"--workers={workers}")[0] == 0
    assert contents("1") == contents("2") and len(list(Path("1").glob("train_*"))) > 4
    assert text_in("1", make.model) == language.END.join([*texts[:60], "\n".join(texts[60:]), ""])

    theirs = ["model=hf", f"model.name={make.model}", "model.lora=null", "model.pretrained=false"]
    run = fit(load_config([*SMALL, *theirs, "data.root=1"]))
    exported = AutoModelForCausalLM.from_pretrained(run.folder / "export")
    assert torch.equal(exported.lm_head.weight, run.model.lm_head.weight)

    nanogpt("foreign", range(200), range(50), vocab_size=200)
    for mistake, named in (
        (["data.root=foreign", "model.pretrained=true"], "tokens are not those of"),
        (["data.root=1", "model.lora={r:2}"], "all weights must train"),
    ):
        with pytest.raises(Refused, match=named):
            fit(load_config([*SMALL, *theirs, *mistake]))
    fit(
        load_config(
            [*SMALL, *theirs, "data.root=1", "model.pretrained=true", "trainer.max_steps=1"]
        )
    )

    assert "other column" in make("in", "--out=1", "--shard-mib=0.0005", "--column=body")[1]
    Path("in/a.jsonl").write_text(json.dumps({"text": "a"}) + '\n\n{"body": "b"}')
    status, output = make("in", "--out=3")
    assert status == 2 and "a.jsonl, line 3 has no column text, only body" in output


@pytest.mark.xdist_group("language")
def test_the_script_goes_on_after_a_kill(start, make):
    language.write_lines("in.jsonl", [{"text": row["prompt"] * 9} for row in language.rows(6000)])
    words = ["in.jsonl", "--shard-mib=0.005", "--workers=1"]
    script = [sys.executable, ROOT / "scripts" / "make_tokens.py", f"--tokenizer={make.model}"]
    first = start(*script, *words, "--out=killed")
    wait_for(Path("killed/train_00001.bin").exists, explain=lambda: first.output)
    first.process.kill()
    first.ends(-signal.SIGKILL)
    with pytest.raises(Refused, match="is not finished"):
        tokens("killed")
    written = Path("killed/train_00001.bin").stat().st_mtime_ns
    assert "shards are already done" in make(*words, "--out=killed")[1]
    make(*words, "--out=whole")
    assert contents("killed") == contents("whole")
    assert Path("killed/train_00001.bin").stat().st_mtime_ns == written


@pytest.mark.cuda
def test_on_a_known_gpu_the_run_reports_its_mfu():
    two_sources("data")
    run = fit(
        load_config([*SMALL, *GPT_SIZE, "data.root=data", "trainer.device=cuda", "trainer.gpus=1"])
    )
    assert ("mfu" in run.summary["speed"]) == bool(peak_flops(torch.cuda.get_device_name()))
