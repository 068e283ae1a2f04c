"""Supervised fine-tuning of a Hugging Face model: it learns to write the answers."""

import copy
import inspect
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt
from torch import Tensor, nn
from transformers import AutoTokenizer, GenerationConfig

from instep import Batch, Mean, Outputs, Rows, Sum, Table, Task

from ..models.hf_export import access_options, ends_of, export, without_peft
from . import hf
from .bits_per_byte import bits_per_byte, bytes_in, bytes_of_tokens

IGNORED = -100  # the label of a token that is no part of an answer
TABLE_ROWS = 20
SPARE_TOKENS = 8  # beyond a batch's longest answer, so that a longer output shows as one


class FineTune(Task):
    """Batches come from `data=pairs`. They are padded on the right, so attention needs no mask."""

    def __init__(
        self,
        model: nn.Module,
        tokenizer: str,
        tokenizer_revision: str | None = None,
        chat_template: str | None = None,
        max_new_tokens: NonNegativeInt | None = None,
        tokenizer_subfolder: str | None = None,  # the data fills these in
        stop_tokens: Sequence[int] = (),
        longest_row: int = 0,
        highest_token: int = 0,
    ) -> None:
        super().__init__(model)
        hf.check_fits(model, highest_token + 1, longest_row, "data.max_length")
        self.tokenizer_options = {"revision": tokenizer_revision, **access_options(model)}
        self.tokenizer_options["subfolder"] = tokenizer_subfolder or ""
        self.tokenizer_name, self.chat_template = tokenizer, chat_template
        self.stop_tokens, self.max_new_tokens = stop_tokens, max_new_tokens
        self.router_weight = hf.router_weight(model)

    @property
    def tokenizer(self) -> Any:
        """No attribute, or the engine would watch it for state."""
        return _load_tokenizer(self.tokenizer_name, **self.tokenizer_options)

    def losses(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each row's summed loss and its number of answer tokens, and any router's loss."""
        inputs, is_answer = {"input_ids": batch["input_ids"]}, batch["labels"] != IGNORED
        if self.router_weight:  # padding must not count in it. Each row ends with an answer
            inputs["attention_mask"] = is_answer.flip(1).cumsum(1).flip(1) > 0
        output = self.model(**inputs, use_cache=False)
        targets = F.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)  # each token's successor
        logits = output.logits.flatten(0, 1).float()
        losses = F.cross_entropy(logits, targets.flatten(), reduction="none").view_as(targets)
        return losses.sum(1), is_answer.sum(1), getattr(output, "aux_loss", None)

    def loss(self, batch: Batch) -> Mapping[str, Mean | Sum]:
        losses, counts, router_loss = self.losses(batch)
        logged = {"loss": Mean(losses.sum(), counts.sum())}
        if self.router_weight and router_loss is not None:
            logged = hf.with_router_loss(logged["loss"], router_loss, self.router_weight)
        return {**logged, "tokens": Sum(counts.sum())}

    def evaluate(self, batch: Batch) -> Outputs:
        losses, counts, _ = self.losses(batch)
        outputs: dict[str, Mean | Rows] = {"loss": Mean(losses.sum(), counts.sum())}
        outputs |= {"losses": Rows(losses), "tokens": Rows(counts)}
        if (sizes := _token_sizes(self.tokenizer)) is not None:
            outputs["bytes"] = Rows(bytes_in(batch["labels"], sizes))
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
        """The likeliest token each time, up to a token that ends an answer."""
        model = without_peft(self.model)
        wanted = self.max_new_tokens or max(map(len, answers)) + SPARE_TOKENS
        # A long prompt must not cut the others' answers short.
        has_room = max(map(len, prompts)) + wanted <= hf.positions(model)
        can_pad = has_room and _ignores_left_padding(model)
        batches = defaultdict(list)
        for place, prompt in enumerate(prompts):
            batches[0 if can_pad else len(prompt)].append(place)
        special = {*self.tokenizer.all_special_ids, *self.tokenizer.added_tokens_decoder}
        ends = sorted({*self.ends, *(special & {answer[-1] for answer in answers})})
        written: dict[int, list[int]] = {}
        for places in batches.values():
            rows = self._write([prompts[place] for place in places], wanted, ends)
            written.update(zip(places, rows, strict=True))
        return [written[place] for place in range(len(prompts))]

    def _write(self, prompts: list[list[int]], wanted: int, ends: list[int]) -> list[list[int]]:
        model, length = without_peft(self.model), max(map(len, prompts))
        end = self.tokenizer.eos_token_id
        padded = [[end] * (length - len(prompt)) + prompt for prompt in prompts]
        mask = [[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        # `generate` would take all else from the model's own settings, such as `min_new_tokens`.
        greedy = GenerationConfig(eos_token_id=ends, pad_token_id=end)
        own, model.generation_config = model.generation_config, greedy
        try:
            written = model.generate(
                input_ids=torch.tensor(padded, device=self.steps_done.device),
                attention_mask=torch.tensor(mask, device=self.steps_done.device),
                max_new_tokens=min(wanted, hf.positions(model) - length),
                **hf.without_router_loss(model),
            )
        finally:
            model.generation_config = own
        return written[:, length:].tolist()

    @property
    def ends(self) -> list[int]:
        """The tokens that end an answer: the tokenizer's, the data's and the model's."""
        of_model = ends_of(without_peft(self.model).generation_config)
        return list(dict.fromkeys([self.tokenizer.eos_token_id, *self.stop_tokens, *of_model]))

    def score(self, rows: Mapping[str, Any]) -> Mapping[str, Any]:
        total = rows["losses"].double().sum()
        scores = {"perplexity": (total / rows["tokens"].sum()).exp()}
        if "bytes" in rows:
            scores["bits_per_byte"] = bits_per_byte(total, rows["bytes"])
        if "prediction" not in rows:
            return scores
        columns = self.predictions(rows)
        return scores | {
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
        export(self.model, folder, self.ends)
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.chat_template = self.chat_template or tokenizer.chat_template
        tokenizer.save_pretrained(folder)


_load_tokenizer = cache(AutoTokenizer.from_pretrained)


@cache
def _token_sizes(tokenizer: Any) -> Tensor | None:
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return bytes_of_tokens(backend.to_str()) if backend else None


def _ignores_left_padding(model: Any) -> bool:
    """A recurrent model, such as RWKV, reads it. One that counts positions itself is shifted."""
    takes_positions = "position_ids" in inspect.signature(model.forward).parameters
    return takes_positions and not getattr(model, "_is_stateful", False)
