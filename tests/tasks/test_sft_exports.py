"""The model that trains is the one that was named, and the export is the one that was scored."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch

from instep import Refused, evaluate, fit, load_config, load_run
from tests import language
from tests.helpers import checkpoint, needs, usable

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("exports")]

FULL, ANSWER_TOKENS = "model.lora=null", 6
EXPERTS = {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5}


def write_sets(folder, rows):
    Path(folder).mkdir(exist_ok=True)
    for name in ("train", "val"):
        language.write_lines(Path(folder, f"{name}.jsonl"), rows)


def settings(*extra, home="."):
    return [
        *("experiment=sft", "logger=none", "trainer.device=cpu", "schedule=constant"),
        *(f"model.name={home}/base", f"data.root={home}/sets", "optimizer.lr=0.02"),
        *("trainer.max_steps=6", "trainer.val_every=99", f"task.max_new_tokens={ANSWER_TOKENS}"),
        *extra,
    ]


def tune(*extra):
    return fit(load_config(settings("run_dir=run", *extra)))


def opened(folder):
    """As the manual says."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(
        folder
    )


@torch.no_grad()
def plain_scores(folder, rows):
    """One row at a time, from the file's own text: the loss, bits per byte, and greedy answers."""
    (model, tokenizer), total, tokens, size, written = opened(folder), 0.0, 0, 0, []
    model.config.output_router_logits = False  # an early transformers 5 cannot generate with them
    for row in rows:
        if turns := row.get("messages"):
            prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True).input_ids
            text, end = turns[1]["content"], "<|over|>"
        else:
            prompt, text, end = tokenizer.encode(row["prompt"]), row["completion"], language.END
        answer = tokenizer.encode(text + end)
        logits = model(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].float()
        total += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="sum")
        tokens, size = tokens + len(answer), size + len(text.encode())
        greedy = {"do_sample": False, "max_new_tokens": ANSWER_TOKENS, "min_new_tokens": 0}
        output = model.generate(torch.tensor([prompt]), **greedy)[0, len(prompt) :]
        written.append(tokenizer.decode(output, skip_special_tokens=True))
    return float(total) / tokens, float(total) / math.log(2) / size, written


def assert_export_is_what_was_scored(run, rows, tolerance=1e-4):
    loss, bits, written = plain_scores(run.folder / "export", rows)
    assert run.metrics["val/loss"] == pytest.approx(loss, rel=tolerance)
    assert run.metrics["val/bits_per_byte"] == pytest.approx(bits, rel=tolerance)
    table = (run.folder / "media").glob(f"val_answers_*{run.summary['best']['step']}.csv")
    if tolerance == 1e-4:  # in bfloat16, rounding may choose another token
        from instep.utils.files import read_csv

        assert [row["prediction"] for row in read_csv(next(table))] == written


def is_an_adapter(run):
    names = {path.name for path in (run.folder / "export").iterdir()}
    assert ("adapter_config.json" in names) != ("config.json" in names)
    return "adapter_config.json" in names


PAIRS, CHATS = language.rows(8), language.chats(8)
SAMPLING = {"eos_token_id": 0, "temperature": 0.6, "min_new_tokens": 5, "no_repeat_ngram_size": 0}
ON_THE_HEAD = "model.lora.target_modules=[q_proj,lm_head]"
# By name: the base, the overrides, the rows, and whether the adapter alone must be enough.
CASES = {
    "lora": ({}, [], PAIRS, True),
    "lora on a chat model": ({"generation": {"eos_token_id": [0, 2]}}, [], CHATS, True),
    "a new end of turn": ({}, ["trainer.max_steps=30"], CHATS, False),
    "all weights": ({"generation": SAMPLING}, [FULL, "trainer.max_steps=20"], CHATS, False),
    "pissa": ({}, ["+model.lora.init_lora_weights=pissa_niter_2"], PAIRS, False),
    "dora": ({}, ["+model.lora.use_dora=true"], PAIRS, None),
    "a changed config": ({}, ["+model.rms_norm_eps=0.1"], PAIRS, False),
    "a tied head": ({"tie_word_embeddings": True}, [ON_THE_HEAD], CHATS, False),
    "tied, and untouched": ({"tie_word_embeddings": True}, [], CHATS, False),
    "repeated layers": ({}, ["+model.lora.layer_replication=[[0,2],[1,2]]"], CHATS, False),
    "a bias": ({}, ["+model.lora.lora_bias=true"], PAIRS, None),
    "experts": ({"kind": "Mixtral", **EXPERTS}, [FULL], PAIRS, False),
    "lora on experts": ({"kind": "Mixtral", **EXPERTS}, ["model.lora.lora_dropout=0"], PAIRS, None),
    "rwkv": ({"kind": "Rwkv", "rescale_every": 1}, [FULL], PAIRS, False),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASES)
def test_an_export_gives_the_runs_loss_and_answers(name):
    base, overrides, rows, adapter_is_enough = CASES[name]
    language.make_base("base", **base)
    write_sets("sets", rows)
    run = tune(*overrides)
    assert_export_is_what_was_scored(run, rows)
    assert adapter_is_enough in (is_an_adapter(run), None)
    if rows is CHATS:
        assert 2 in opened("run/export")[0].generation_config.eos_token_id


@pytest.mark.parametrize("kind", usable(FULL, "checkpoint.save_frozen=true"))
@needs("changed_data")
def test_a_resumed_run_exports_the_same(kind):
    language.make_base("base", generation=SAMPLING)
    write_sets("sets", CHATS)
    tune(kind, "trainer.max_steps=2")
    Path("run/export/adapter_config.json").write_text("of an earlier export")
    assert_export_is_what_was_scored(tune(kind), CHATS)
    generation = json.loads(Path("run/export/generation_config.json").read_text())
    assert (generation["temperature"], generation["eos_token_id"]) == (0.6, [0, 2])
    assert Path("run/export/earlier/adapter_config.json").exists()

    language.write_lines("sets/train.jsonl", [*CHATS[:-1], CHATS[0]])
    with pytest.raises(Refused, match=r"(?s)data has changed.*train.jsonl, line 8"):
        tune(kind, "trainer.max_steps=8")


@pytest.mark.lengthy
def test_gemma_3_trains_and_is_exported_on_two_ranks_and_under_fsdp(on_ranks, once):
    def fill(home):
        language.make_base(home / "base", "Gemma3")
        write_sets(home / "sets", CHATS)

    kinds = {"lora": [], "full": [FULL], "sharded": usable("trainer.strategy=fsdp")}
    home = once("gemma", fill)
    runs = on_ranks("gemma-runs", 2, {k: settings(*v, home=home) for k, v in kinds.items()})
    for name in kinds:
        assert_export_is_what_was_scored(load_run(runs / name), CHATS)


@pytest.mark.thorough
@pytest.mark.parametrize("kind", [[], [FULL]])
def test_a_second_stage_goes_on_from_the_first(kind):
    language.make_base("base")
    write_sets("sets", PAIRS)
    first = tune()
    assert is_an_adapter(first) and first.metrics["val/loss"] < plain_scores("base", PAIRS)[0] - 0.3
    again = ["model.name=run/export", "run_dir=second", "optimizer.lr=1e-9", *kind]
    tune(*again, "trainer.max_steps=1")
    second = tune(*again, "trainer.max_steps=2")
    assert second.metrics["val/loss"] == pytest.approx(first.metrics["val/loss"], rel=1e-4)
    assert_export_is_what_was_scored(second, PAIRS)


def test_a_second_stage_keeps_a_head_that_the_first_has_untied():
    language.make_base("base", tie_word_embeddings=True)
    write_sets("sets", PAIRS)
    tune(ON_THE_HEAD)
    again = ["model.name=run/export", "run_dir=second", FULL]
    tune(*again, "trainer.max_steps=1")
    second = tune(*again, "trainer.max_steps=2")
    assert evaluate(second).metrics["val/loss"] == second.metrics["val/loss"]
    assert_export_is_what_was_scored(second, PAIRS)
    Path("sets/train.jsonl").unlink()  # a folder to evaluate needs none
    assert evaluate(second).metrics["val/loss"] == second.metrics["val/loss"]


def test_the_router_loss_is_hugging_faces_own():
    language.make_base("base", "Mixtral", **EXPERTS)
    write_sets("sets", PAIRS)
    run = tune(FULL, "trainer.max_steps=1", "task.max_new_tokens=0")
    (batch,) = run.batches("val")
    ends = [int((labels != -100).nonzero().max()) + 1 for labels in batch["labels"]]
    mask = torch.arange(max(ends)) < torch.tensor(ends)[:, None]
    theirs = opened("base")[0](batch["input_ids"], mask, labels=batch["labels"])
    assert run.history[0]["train/loss"] == pytest.approx(theirs.loss.item(), rel=1e-5)
    assert run.history[0]["train/router_loss"] == pytest.approx(theirs.aux_loss.item(), rel=1e-5)


@pytest.mark.parametrize("kind", [FULL, "+model.lora.modules_to_save=[lm_head,norm]"])
@needs("frozen_weights")
def test_weights_that_train_stay_in_fp32(kind):
    language.make_base("base")
    write_sets("sets", PAIRS)
    run = tune(kind, "model.dtype=bfloat16")
    assert {weight.dtype for weight in checkpoint("run")["model"].values()} == {torch.float32}
    assert_export_is_what_was_scored(run, PAIRS, tolerance=0.02)


def test_a_run_whose_weights_were_in_bfloat16_resumes(monkeypatch):
    from instep.models import hf

    language.make_base("base")
    write_sets("sets", PAIRS)
    with monkeypatch.context() as as_it_was:
        as_it_was.setattr(hf, "_freeze_what_reads_no_text", lambda model: model.bfloat16())
        tune(FULL, "trainer.max_steps=1")
    assert checkpoint("run")["model"]["lm_head.weight"].dtype == torch.bfloat16
    assert tune(FULL, "trainer.max_steps=2").summary["step"] == 2


def test_the_tokenizer_gets_the_models_options_and_no_secret_is_stored():
    language.make_base("base/inner")
    write_sets("sets", PAIRS)
    phrase = "_".join(["hf", "x" * 34])
    options = [f"model.name={Path('base').resolve()}", "+model.subfolder=inner"]
    run = tune(*options, f"+model.token={phrase}")
    assert_export_is_what_was_scored(run, PAIRS)
    again = evaluate(run, [f"model.token={phrase}"])
    assert again.metrics["val/loss"] == run.metrics["val/loss"]
    files = (path for path in Path("run").rglob("*") if path.is_file())
    assert not [path for path in files if phrase.encode() in path.read_bytes()]


def test_a_base_that_does_not_fit_is_refused_before_the_first_step():
    write_sets("sets", PAIRS)
    for changes, named in (
        ({"vocab_size": 200}, "kinds of tokens"),
        ({"max_position_embeddings": 4}, "data.max_length=4"),
    ):
        language.make_base("base", **changes)
        with pytest.raises(Refused, match=named):
            tune()
    language.make_base("whole")
    shutil.copytree("whole", "base", dirs_exist_ok=True)
    opened("whole")[0].model.save_pretrained("base")
    with pytest.raises(Refused, match="lm_head"):
        tune()
