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
from instep.loading import context
from instep.models.gpt import GPT
from instep.runner.jobs.peaks import peak_flops
from instep.tasks.pretrain import Pretrain
from instep.utils import devices
from scripts import make_tokens
from tests import ROOT, language
from tests.helpers import GPU, assert_same_run, contents, needs, usable, wait_for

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
    assert sizes == {"train": 110, "val": 13, "val_code": 3, "val_web": 10}


@pytest.mark.slow
@needs("slices")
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
    web, code = (whole.metrics[f"val_{name}/loss"] for name in ("web", "code"))
    assert whole.metrics["val/loss"] == pytest.approx(0.75 * web + 0.25 * code)
    assert whole.metrics["val/samples"] == 13
    speed = whole.summary["speed"]
    assert speed["tokens_per_second"] == pytest.approx(8 * speed["samples_per_second"], rel=1e-3)

    begun = on_ranks(
        "pretrain",
        2,
        {"run": [*settings, "trainer.max_time=0.001s", *usable("trainer.recompute=true")]},
    )
    shutil.copytree(begun / "run", "run")
    shutil.copytree(root, "moved")
    resumed = fit(
        load_config(["resume=run", "data.root=moved", "trainer.max_time=null", "trainer.gpus=1"])
    )
    assert_same_run("run", "whole")
    for name in ("val_web", "val"):
        scores = evaluate(resumed, [f"split={name}"]).metrics
        assert scores[f"{name}/loss"] == whole.metrics[f"{name}/loss"]
    np.memmap("moved/web/train.bin", np.uint16, "r+")[777] = 5
    with pytest.raises(Refused, match=r"(?s)data has changed.*web/train.bin"):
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


@pytest.mark.parametrize(
    ("written", "given", "advised"),
    [("uint32", None, "uint32"), ("int64", None, "int64"), ("int64", "uint32", "int64")],
)
def test_wide_tokens_are_not_taken_for_more_narrow_ones(written, given, advised):
    Path("data").mkdir()
    np.arange(801, dtype=written).tofile("data/train.bin")
    with pytest.raises(Refused, match=f"dtype={advised}"):
        tokens("data", dtype=given)
    split = tokens("data", context=8, dtype=advised).splits["train"]
    assert split.size == 100 and split.sample(99)[1].tolist() == list(range(793, 801))


def llm_c(path, mark, version, values, dtype, count=None):
    header = np.array([mark, version, count or len(values), *[0] * 253], np.int32)
    Path(path).write_bytes(header.tobytes() + np.array(values, dtype).tobytes())


def test_the_shards_of_llm_c_are_held_to_their_headers():
    Path("data").mkdir()
    llm_c("data/my_train_set_val_0.bin", 20240801, 7, range(128_000, 128_017), np.uint32)
    llm_c("data/my_train_set_train_1.bin", 20240801, 7, range(70_000, 70_081), np.uint32)
    data = tokens("data", context=8)
    assert {name: split.size for name, split in data.splits.items()} == {"train": 10, "val": 2}
    assert data.info["vocabulary"] == 128_256 and data.splits["val"].sample(0)[0][0] == 128_000
    llm_c("data/my_train_set_train_1.bin", 20240520, 1, range(81), np.uint16, count=90)
    with pytest.raises(Refused, match=r"train_1\.bin has 81 tokens, but its header says 90"):
        tokens("data")


def test_every_token_file_is_used_or_refused_and_so_is_every_token():
    Path("data").mkdir()
    for name in ("train-00003", "train_4", "validation", "test", "more"):
        np.arange(5000, dtype=np.uint16).tofile(f"data/{name}.bin")
    with pytest.raises(Refused, match=r"data.ignore=\[more.bin\]"):
        tokens("data")
    sizes = {k: v.size for k, v in tokens("data", 100, ignore=["more.bin"]).splits.items()}
    assert sizes == {"train": 100, "val": 50, "test": 50}
    np.memmap("data/train_4.bin", np.uint16, "r+")[4321] = 60_000
    with pytest.raises(Refused, match=r"train_4\.bin holds the token 60000"):
        tokens("data", ignore=["more.bin"])


def test_a_source_without_validation_tokens_is_refused_or_left_out():
    two_sources("data")
    nanogpt("data/books", range(81), [])
    with pytest.raises(Refused, match=r"data.not_in_val=\[books\]"):
        tokens("data", 8)
    val = tokens("data", 8, not_in_val=["books"]).splits["val"]
    assert val.mixed({"val_web/loss": 1.0, "val_code/loss": 12.0}) == {"loss": 2.0}


def test_a_run_of_an_earlier_release_keeps_its_own_validation_samples():
    two_sources("data")
    np.arange(99, dtype=np.uint16).tofile("data/web/test.bin")
    with context.entered(context.Context(Plan(0, 1, 1), stored={"info": {}})):
        data = tokens("data", context=8, weights={"web": 2, "code": 1})
    assert data.splits["val"].size == 9 and "test_web" not in data.splits
    assert data.fingerprint == "833e5e08-6b4a8beb-a6936489-04d26552"


@pytest.mark.slow
@needs("changed_data")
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


CARDS = {
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H200": 989,
    "NVIDIA H20": 148,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA GB200": 2500,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA RTX A6000": 155,
    "NVIDIA GeForce RTX 3090": 71,
    "Tesla T4": 65,
    **dict.fromkeys(["NVIDIA GeForce RTX 3090 Ti", "NVIDIA GeForce RTX 4090 D", "NVIDIA A40-8Q"]),
    **dict.fromkeys(["NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA GeForce RTX 4090 Laptop GPU"]),
}


def test_no_card_gets_the_peak_of_another():
    expected = {card: peak and peak * 1e12 for card, peak in CARDS.items()}
    assert {card: peak_flops(card) for card in CARDS} == expected


# ---- The script


@pytest.fixture
def make(once, monkeypatch, capsys):
    model = language.tiny_model(once)

    def make(*words):
        monkeypatch.setattr(sys, "argv", ["", f"--tokenizer={model}", *words])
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


@pytest.mark.slow
@pytest.mark.xdist_group("language")
@pytest.mark.parametrize("pieces", [False, True])
def test_documents_get_their_start_token_keep_their_splits_and_give_bits_per_byte(
    make, monkeypatch, pieces
):
    tokenizer = language.make_tokenizer("tokenizer", pieces=pieces)
    texts = {"train": "Peru é Lima\n" * 40, "eval": "Japan é Tokyo\n" * 9, "test": "Peru Peru Peru"}
    Path("in").mkdir()
    for name, text in texts.items():
        Path(f"in/{name}.txt").write_text(text, "utf-8")
    monkeypatch.setattr(make_tokens, "TEXT_AT_ONCE", 30)
    words = ["in", "--out=out", "--tokenizer=tokenizer"]
    assert make(*words)[0] == 0
    for name, text in zip(("train", "val", "test"), texts.values(), strict=True):
        written = np.fromfile(f"out/{name}_00000.bin", np.uint16).tolist()
        assert written == [*tokenizer(text).input_ids, 0] and (written[0] == 3) == pieces

    scores = fit(load_config([*SMALL, *GPT_SIZE, "data.root=out"])).metrics
    scored = [*tokenizer(texts["eval"]).input_ids, 0][1:]
    # The first token is never predicted, and SentencePiece puts a space before the text.
    size = len(tokenizer.decode(scored[:-1]).encode()) + pieces
    bits = scores["val/loss"] * len(scored) / math.log(2)
    assert scores["val/bits_per_byte"] == pytest.approx(bits / size, rel=1e-5)

    np.memmap("out/train_00000.bin", np.uint16, "r+")[77] += 1
    with pytest.raises(Refused, match=r"train_00000\.bin has changed since it was made"):
        tokens("out")
    assert "has changed since it was made" in make(*words)[1]
    Path("out/train_00000.bin").unlink()
    assert make(*words)[0] == 0 and tokens("out")

    language.write_lines("part_0.jsonl", [{"text": "a"}])
    language.write_lines("test.jsonl", [{"text": "b"}])
    assert "part_0.jsonl is named for no split" in make("part_0.jsonl", "test.jsonl", "--out=x")[1]

    monkeypatch.setattr(make_tokens, "LARGEST_ROW", 10)
    assert "txt, line 1 has over" in make("in", "--out=other")[1]


@pytest.mark.slow
@pytest.mark.xdist_group("language")
def test_pretraining_has_the_router_loss_too():
    from instep.models import hf

    experts = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}
    language.make_base("base", "Mixtral", **experts)
    task, row = Pretrain(hf.load("base"), 310, 8), torch.arange(18).view(2, 9)
    ours = task.loss((row[:, :-1], row[:, 1:]))["loss"]
    theirs = task.model(row[:, :-1], labels=row[:, :-1], shift_labels=row[:, 1:].contiguous()).loss
    assert (ours.total / ours.count).item() == pytest.approx(theirs.item(), rel=1e-5)
    assert task.flops_per_token is None


@pytest.mark.thorough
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


@pytest.mark.gpu
def test_on_a_known_gpu_the_run_reports_its_mfu():
    two_sources("data")
    run = fit(
        load_config([*SMALL, *GPT_SIZE, "data.root=data", "trainer.device=auto", "trainer.gpus=1"])
    )
    assert ("mfu" in run.summary["speed"]) == bool(peak_flops(devices.name(torch.device(GPU))))
