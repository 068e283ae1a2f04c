import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from instep import Refused, evaluate, fit, load_config, load_run
from instep.data.text import text
from instep.models.gpt import GPT
from instep.tasks.language_model import LanguageModel
from tests import ROOT
from tests.helpers import checkpoint, largest_gap, needs
from tests.tasks.examples import SHORT, assert_resumes_and_evaluates, on_three_ranks

CORPUS = ROOT / "LICENSE"
SETTINGS = [
    *("experiment=shakespeare", f"data.root={CORPUS}", "data.context=16", "data.batch_size=7"),
    *("data.eval_batch_size=2", "model.layers=1", "model.width=16", "task.sample_length=20"),
]


def test_three_ranks_match_one_and_the_loss_is_a_mean_over_tokens(on_ranks):
    runs = on_three_ranks(on_ranks, "text", SETTINGS)
    assert_resumes_and_evaluates(runs)
    fit(load_config([*SHORT, *SETTINGS, "run_dir=alone"]))
    assert largest_gap(checkpoint(runs / "unbroken")["model"], checkpoint("alone")["model"]) < 1e-5

    run, whole = load_run(runs / "unbroken"), CORPUS.read_text()
    tokens = torch.tensor(
        [sorted(set(whole)).index(letter) for letter in whole[int(0.9 * len(whole)) :]]
    )
    assert (len(tokens) - 1) % 16, "the last window must be a short one"
    logits = torch.cat([run.model(window[None])[0] for window in tokens[:-1].split(16)])
    assert run.metrics["val/loss"] == pytest.approx(F.cross_entropy(logits, tokens[1:]).item())
    assert len((run.folder / "media/val_sample_00000006.txt").read_text()) == 20


def test_the_gpt_cannot_see_ahead():
    model, tokens = GPT("abc", 8).eval(), torch.zeros(2, 8, dtype=torch.long)
    tokens[1, 5] = 1
    first, second = model(tokens)
    assert torch.equal(first[:5], second[:5]) and not torch.equal(first[6], second[6])


@pytest.mark.parametrize("ignored", [-1, -100])
def test_negative_targets_do_not_count(ignored):
    task = LanguageModel(torch.nn.Embedding(3, 3), "abc", context=3)
    tokens = torch.tensor([[0, 1, 2]])
    loss = task.loss((tokens, torch.tensor([[1, ignored, 0]])))
    expected = F.cross_entropy(task.model(tokens)[0, ::2], torch.tensor([1, 0]))
    assert (loss.total / loss.count).item() == pytest.approx(expected.item())


def test_a_text_is_mapped_and_reads_the_same_from_windows():
    Path("clean.txt").write_text("Grüße, 世界\n" * 50, "utf-8")
    Path("windows.txt").write_text("Grüße, 世界\n" * 50, "utf-8-sig", newline="\r\n")
    clean, windows = text("clean.txt"), text("windows.txt")
    assert (clean.fingerprint, clean.info) == (windows.fingerprint, windows.info)
    tokens = windows.splits["train"].dataset.tokens
    assert isinstance(tokens, np.memmap)
    assert "".join(windows.info["vocabulary"][token] for token in tokens[:10]) == "Grüße, 世界\n"


@pytest.mark.parametrize(
    ("content", "named"),
    [(b"", "empty"), ("é".encode("cp1252"), "UTF-8"), ("ab".encode("utf-16-le"), "UTF-8")],
)
def test_a_file_that_is_no_utf8_text_is_refused(content, named):
    Path("a.txt").write_bytes(content)
    with pytest.raises(Refused, match=named):
        text("a.txt")


@needs("changed_data")
def test_another_text_is_scored_whole_in_the_models_vocabulary():
    shutil.copy(CORPUS, "own.txt")
    run = fit(load_config([*SHORT, *SETTINGS, "data.root=own.txt"]))
    Path("other.txt").write_text("the rights " * 10)
    assert evaluate(run, ["data.root=other.txt"]).metrics["test/samples"] == 7
    Path("other.txt").write_text("世界" * 30)
    with pytest.raises(Refused, match="never saw"):
        evaluate(run, ["data.root=other.txt"])
