"""A LoRA step on distilgpt2: ours and that of Hugging Face's Trainer, on the same batches."""

import contextlib
import io
import json
import random
import statistics
import tempfile
import time
from itertools import islice, pairwise
from pathlib import Path

from instep import Plan, fit, load_config
from instep.data.pairs import pairs
from instep.models import hf
from instep.tasks.sft import FineTune

NAME, STEPS, WARMUP, BATCH_SIZE = "distilbert/distilgpt2", 8, 2, 4

moments: list[float] = []  # one in each step


class Timed(FineTune):
    def after_step(self) -> None:
        moments.append(time.perf_counter())


def _write_rows(path: Path) -> None:
    dice, words = random.Random(0), ["the", "cat", "sat", "on", "a", "red", "mat", "today"]
    texts = (" ".join(dice.choices(words, k=dice.randint(8, 24))) for _ in range(200))
    path.write_text("".join(json.dumps({"prompt": t, "completion": f" {t}"}) + "\n" for t in texts))


def _milliseconds() -> float:
    steps = [end - start for start, end in pairwise(moments[WARMUP - 1 :])]
    moments.clear()
    return 1000 * statistics.mean(steps)


def _settings(folder: str) -> list[str]:
    _write_rows(Path(folder, "rows.jsonl"))
    named = [f"model.name={NAME}", f"data.root={folder}/rows.jsonl", f"run_dir={folder}/run"]
    short = [f"trainer.max_steps={STEPS}", f"data.batch_size={BATCH_SIZE}", "data.val_fraction=0"]
    return ["experiment=sft", *named, *short, "logger=none", "trainer.device=cpu"]


def ours() -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        run = fit(load_config([*_settings(folder), f"task._target_={__name__}.Timed"]))
        return _milliseconds(), run.history[-1]["train/loss"]


def trainer() -> tuple[float, float]:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Clock(TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            moments.append(time.perf_counter())

    class InOurOrder(Trainer):
        def _get_train_sampler(self, *_: object) -> list[int]:
            order = Plan(0, BATCH_SIZE, 1).train_indices(split.size, 0)
            return [int(index) for batch in islice(order, STEPS) for index in batch]

    def collate(samples: list) -> dict:
        return {key: split.collate(samples)[key] for key in ("input_ids", "labels")}

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        config = load_config(_settings(folder))
        split = pairs(config.data.root, NAME, val_fraction=0).splits["train"]
        options = {"per_device_train_batch_size": BATCH_SIZE, "remove_unused_columns": False}
        options |= {"learning_rate": config.optimizer.lr, "max_steps": STEPS, "use_cpu": True}
        arguments = TrainingArguments(folder, **options, save_strategy="no", disable_tqdm=True)
        model = hf.load(NAME, dict(config.model.lora))
        done = InOurOrder(model, arguments, collate, split.dataset, callbacks=[Clock()]).train()
        return _milliseconds(), done.training_loss
