"""`experiment=sft`, against Hugging Face's own Trainer and `generate`."""

import math
import os
import shutil
import sys
from functools import partial
from itertools import islice
from pathlib import Path

import pytest
import torch

from instep import Plan, Refused, evaluate, fit, load_config, load_run
from instep.models import hf
from instep.tasks.sft import FineTune
from instep.utils import seeding
from tests import language
from tests.helpers import TRAIN, assert_same_run, checkpoint, needs, read_notes, usable

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("language")]

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LORA = {"r": 8, "lora_alpha": 16, "lora_dropout": 0.0, "target_modules": "all-linear"}
STEPS = 12


@pytest.fixture
def model(once):
    return language.tiny_model(once)


def settings(model, *extra):
    named = [f"model.name={model}", f"data.root={model.parent / 'pairs.jsonl'}"]
    short = [f"trainer.max_steps={STEPS}", "trainer.val_every=6", "trainer.log_every=1"]
    return [
        "experiment=sft",
        *named,
        *short,
        "optimizer.lr=1e-2",
        "logger=none",
        "trainer.device=cpu",
        *extra,
    ]


def train(model, *extra):
    return fit(load_config(settings(model, *extra)))


class Watched(FineTune):
    def loss(self, batch):
        from tests import kit

        dropouts = [part for part in self.modules() if isinstance(part, torch.nn.Dropout)]
        lengths = ((batch["labels"] != -100) * torch.arange(batch["labels"].shape[1])).amax(1) + 1
        kit.note(
            "step",
            dropout=[part.training for part in dropouts],
            spare=int(batch["labels"].shape[1] - lengths.max()),
        )
        if kit.fault("terminate", int(self.steps_done) + 1):
            os.kill(os.getpid(), 15)
        return super().loss(batch)


def runs(on_ranks, model, ranks):
    plain = [*(f"+model.{key}=0.0" for key in NO_DROPOUT), "data.val_fraction=0"]
    watched = settings(model, f"task._target_={__name__}.Watched")
    stop = {"what": "terminate", "step": 4}
    calls = {
        "lora": settings(model, *plain, "model.lora.lora_dropout=0.0"),
        "full": settings(model, *plain, "model.lora=null", "optimizer.lr=1e-3"),
        "whole": watched,
        "stopped": {"overrides": watched, "fault": stop},
        "resumed": [*watched, "run_dir=stopped"],
        "recomputed": [*watched, *usable("trainer.recompute=true")],
    }
    return on_ranks("sft", ranks, calls)


def trainers_losses(model, lora, lr):
    """The rows are cut into tokens, padded and masked here, and Trainer computes the loss."""
    from transformers import AutoTokenizer, DataCollatorForSeq2Seq, Trainer, TrainingArguments

    tokenizer, samples = AutoTokenizer.from_pretrained(model, pad_token=language.END), []
    for row in language.rows():
        prompt, answer = (
            tokenizer.encode(text) for text in (row["prompt"], row["completion"] + language.END)
        )
        samples.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    order = list(islice(Plan(0, 8, 8).train_indices(len(samples), 0), STEPS))

    class InOurOrder(Trainer):
        def _get_train_sampler(self, *_):
            return [int(index) for batch in order for index in batch]

    seeding.seed_all("model", 0)
    options = {"learning_rate": lr, "max_steps": STEPS, "logging_steps": 1, "save_strategy": "no"}
    arguments = TrainingArguments("out", **options, use_cpu=True, disable_tqdm=True, report_to=[])
    network, collate = hf.load(str(model), lora, **NO_DROPOUT), DataCollatorForSeq2Seq(tokenizer)
    trainer = InOurOrder(network, arguments, collate, samples)
    trainer.train()
    return [line["loss"] for line in trainer.state.log_history if "loss" in line]


@pytest.mark.lengthy
@pytest.mark.parametrize(("name", "lora", "lr"), [("lora", LORA, 1e-2), ("full", None, 1e-3)])
def test_the_loss_follows_trainers_on_one_rank_and_on_two(on_ranks, model, name, lora, lr):
    theirs = trainers_losses(model, lora, lr)
    assert len(theirs) == STEPS and theirs[-1] < theirs[0] - 1
    for ranks in (1, 2):
        history = load_run(runs(on_ranks, model, ranks) / name).history
        assert [line["train/loss"] for line in history] == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("ranks", [1, 2])
@needs("recompute")
def test_with_all_dropout_on_a_resume_and_recomputing_give_the_same_bits(on_ranks, model, ranks):
    home = runs(on_ranks, model, ranks)
    log = (home / "stopped" / "log.txt").read_text()
    assert "Resuming at step 4" in log and "changes" not in log
    assert_same_run(home / "stopped", home / "whole")
    assert_same_run(home / "recomputed", home / "whole")
    for note in read_notes(home / "resumed-notes", "step"):
        assert len(note["dropout"]) > 8 and all(note["dropout"]) and note["spare"] == 0
    assert all("lora_" in name for name in checkpoint(home / "whole")["model"])


@pytest.mark.parametrize("lora", [[], ["model.lora=null"]])
def test_the_export_opens_and_gives_the_runs_scores_and_answers(model, lora):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    Path("sets").mkdir()
    language.write_lines("sets/train.jsonl", language.rows())
    language.write_lines("sets/val.jsonl", language.rows()[:12])  # which it can learn by heart
    run = train(model, *lora, "data.root=sets", "trainer.max_steps=40", "trainer.val_every=20")
    opened = AutoModelForCausalLM.from_pretrained(run.folder / "export").eval()
    Path("usual").touch()
    modes = {path.stat().st_mode for path in (run.folder / "export").iterdir()}
    assert modes == {Path("usual").stat().st_mode}
    tokenizer, rows = (
        AutoTokenizer.from_pretrained(run.folder / "export"),
        evaluate(run).predictions,
    )
    total = count = 0
    for row in rows:
        given = language.rows()[int(row["path"].rpartition(" ")[2]) - 1]
        assert (row["prompt"], row["answer"]) == (given["prompt"], given["completion"])
        prompt, answer = tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["answer"]), 0]
        labels = torch.tensor([[-100] * len(prompt) + answer])
        total += opened(torch.tensor([prompt + answer]), labels=labels).loss.item() * len(answer)
        count += len(answer)
        written = opened.generate(torch.tensor([prompt]), max_new_tokens=9, do_sample=False)
        assert row["prediction"].startswith(
            tokenizer.decode(written[0, len(prompt) :], skip_special_tokens=True)
        )
    assert run.metrics["val/perplexity"] == pytest.approx(math.exp(total / count), rel=1e-4)
    matches = [row["prediction"].strip() == row["answer"].strip() for row in rows]
    assert run.metrics["val/exact_match"] == sum(matches) / 12
    assert any(matches) or not lora
    assert list((run.folder / "media").glob("val_answers_*.csv"))


@needs("frozen_weights")
def test_a_base_model_that_has_changed_is_refused(model):
    shutil.copytree(model, "base")
    run = train(model, "model.name=base", "trainer.max_steps=1")
    assert run.config.model.name == run.config.data.tokenizer == str(Path("base").resolve())
    language.make_model("base", seed=1)
    longer = load_config([f"resume={run.folder}", "trainer.max_steps=2"])
    for use in (partial(fit, longer), partial(evaluate, run), lambda: run.model):
        with pytest.raises(Refused, match="base model has changed"):
            use()


@pytest.mark.thorough
@needs("frozen_weights")
@pytest.mark.lengthy
def test_distilgpt2_loads_by_name_and_its_checkpoint_is_small(model):
    from huggingface_hub import model_info

    try:
        model_info("distilbert/distilgpt2")
    except Exception as error:
        pytest.skip(f"the hub cannot be reached ({type(error).__name__})")
    short = ["trainer.max_steps=1", "trainer.eval_samples=1", "task.max_new_tokens=2"]
    run = train(model, "model.name=distilbert/distilgpt2", "data.batch_size=2", *short)
    assert (run.folder / "checkpoints" / "last.pt").stat().st_size < 10e6
    assert run.metrics["val/perplexity"] < 50_257 / 10, "it knows English"


def test_without_the_extra_the_message_names_it(start):
    Path("hidden/transformers").mkdir(parents=True)
    Path("hidden/transformers/__init__.py").write_text(
        "raise ModuleNotFoundError(name='transformers')"
    )
    words = ["experiment=sft", "model.name=x", f"data.root={sys.executable}"]
    assert (
        "pip install '.[hf]'" in start(*TRAIN, *words, env={"PYTHONPATH": "hidden"}).ends(2).output
    )


@pytest.mark.gpu
def test_on_a_gpu_it_learns_with_recomputing_in_bf16(model):
    run = train(
        model,
        "trainer.device=auto",
        "trainer.gpus=1",
        *usable("trainer.recompute=true"),
        "model.dtype=bfloat16",
    )
    assert run.history[-1]["train/loss"] < run.history[0]["train/loss"] - 1
    assert evaluate(run).metrics["val/loss"] == pytest.approx(run.metrics["val/loss"], rel=1e-3)
