"""Supervised fine-tuning of a Hugging Face model: it learns to write the answers."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn
from transformers import AutoTokenizer

from instep import Batch, Mean, Outputs, Rows, Sum, Table, Task

IGNORED = -100  # the label of a token that is no part of an answer
TABLE_ROWS = 20
SPARE_TOKENS = 8  # beyond a batch's longest answer, so that a longer output shows as one

load_tokenizer = cache(AutoTokenizer.from_pretrained)


class FineTune(Task):
    """Batches come from `data=pairs`. They are padded on the right, so they need no mask."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: str,
        tokenizer_revision: str | None = None,
        chat_template: str | None = None,
        max_new_tokens: NonNegativeInt | None = None,
    ) -> None:
        super().__init__(model)
        self.tokenizer_name, self.revision = tokenizer, tokenizer_revision
        self.chat_template = chat_template
        self.max_new_tokens = max_new_tokens

    @property
    def tokenizer(self) -> Any:
        """No attribute, or the engine would watch it for state."""
        return load_tokenizer(self.tokenizer_name, revision=self.revision)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each row: the summed loss of its answers' tokens, and their number."""
        logits = self.model(input_ids=batch["input_ids"], use_cache=False).logits
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)  # each token's successor
        losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
        return losses.view_as(targets).sum(1), (targets != IGNORED).sum(1)

    def loss(self, batch: Batch) -> Mapping[str, Mean | Sum]:
        losses, counts = self.losses(batch)
        return {"loss": Mean(losses.sum(), counts.sum()), "tokens": Sum(counts.sum())}

    def evaluate(self, batch: Batch) -> Outputs:
        losses, counts = self.losses(batch)
        outputs: dict[str, Mean | Rows] = {"loss": Mean(losses.sum(), counts.sum())}
        outputs |= {"losses": Rows(losses), "tokens": Rows(counts)}
        rows = zip(
            *(batch[key].tolist() for key in ("input_ids", "labels", "answer_start")), strict=True
        )
        prompts, answers = [], []
        for tokens, labels, start in rows:
            prompts.append(tokens[:start])
            answers.append([label for label in labels[start:] if label != IGNORED])
        texts = {"prompt": prompts, "answer": answers}
        if self.max_new_tokens != 0:
            texts["prediction"] = self.generate(prompts, answers)
        decode = self.tokenizer.decode
        for name, column in texts.items():
            outputs[name] = Rows([decode(tokens, skip_special_tokens=True) for tokens in column])
        return outputs

    def generate(self, prompts: list[list[int]], answers: list[list[int]]) -> list[list[int]]:
        """The likeliest token each time, up to the token that ends an answer."""
        length, tokenizer = max(map(len, prompts)), self.tokenizer
        wanted = self.max_new_tokens or max(map(len, answers)) + SPARE_TOKENS
        room = (getattr(self.model.config, "max_position_embeddings", None) or 2**30) - length
        if room < wanted and len(prompts) > 1:  # a long prompt must not cut the others' answers
            return [self.generate([p], [a])[0] for p, a in zip(prompts, answers, strict=True)]
        special = {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}
        ends = sorted({tokenizer.eos_token_id} | ({answer[-1] for answer in answers} & special))
        device = self.steps_done.device
        padded = [[ends[0]] * (length - len(prompt)) + prompt for prompt in prompts]  # on the left
        mask = [[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        written = self.model.generate(
            input_ids=torch.tensor(padded, device=device),
            attention_mask=torch.tensor(mask, device=device),
            max_new_tokens=min(wanted, room),
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=ends,
            pad_token_id=tokenizer.eos_token_id,
        )
        return written[:, length:].tolist()

    def score(self, rows: Mapping[str, Any]) -> Mapping[str, Any]:
        perplexity = (rows["losses"].double().sum() / rows["tokens"].sum()).exp()
        if "prediction" not in rows:
            return {"perplexity": perplexity}
        columns = self.predictions(rows)
        return {
            "perplexity": perplexity,
            "exact_match": sum(columns["exact_match"]) / len(rows["answer"]),
            "answers": Table(list(columns), list(zip(*columns.values(), strict=True))[:TABLE_ROWS]),
        }

    def predictions(self, rows: Mapping[str, Any]) -> Mapping[str, Sequence[Any]]:
        columns = {name: rows[name] for name in ("prompt", "answer", "prediction") if name in rows}
        if "prediction" in rows:
            pairs = zip(rows["prediction"], rows["answer"], strict=True)
            columns["exact_match"] = [int(ours.strip() == given.strip()) for ours, given in pairs]
        return columns | {"loss": (rows["losses"] / rows["tokens"]).tolist()}

    def export_best(self, folder: Path) -> None:
        """With LoRA, only the adapter: `from_pretrained` fetches the base model by its name."""
        self.model.save_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(self.tokenizer_name, revision=self.revision)
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)
