"""`data=pairs`: prompts with their answers, or chats, as tokens for `experiment=sft`."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from ...engine.data import Data
from ...utils.errors import Refused, first_few, first_line
from ...utils.logging.console import warn
from ...utils.rules import Count, Fraction
from ..datasets import NamedRows, from_datasets
from ..loaders.splitting import SPLITS
from . import rows
from .encoding import PLAIN_TEMPLATE, Encoded, encode

IGNORED = -100  # the label of a token that does not count, as in Hugging Face's models


class Examples(NamedRows):
    """The rows of one file that are short enough."""

    def __init__(self, path: Path, tokenizer: Any, max_length: int) -> None:
        self.encoded: list[Encoded] = []
        self.row_names = []
        self.has_chats, too_long = False, []
        for row in rows.read(path):
            encoded = encode(row, tokenizer)
            self.has_chats |= row.messages is not None
            if len(encoded.tokens) > max_length:
                too_long.append(f"{row.where}: {len(encoded.tokens):,} tokens")
            else:
                self.encoded.append(encoded)
                self.row_names.append(row.where)
        if too_long:
            warn(
                f"{len(too_long):,} of the {len(too_long) + len(self):,} rows are left out: "
                f"they have over {max_length:,} tokens (data.max_length):{first_few(too_long, 3)}"
            )
        if not self.encoded:
            raise Refused(f"{path} has no rows{' that are short enough' if too_long else ''}.")

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.encoded[index]
        tokens = torch.from_numpy(row.tokens).long()
        labels = tokens.masked_fill(torch.from_numpy(~row.is_answer), IGNORED)
        return {"input_ids": tokens, "labels": labels, "answer_start": row.answer_start}


def padded(samples: list[dict[str, Any]], padding: int) -> dict[str, torch.Tensor]:
    """To the batch's own longest row, on the right."""
    return {
        "input_ids": pad_sequence([sample["input_ids"] for sample in samples], True, padding),
        "labels": pad_sequence([sample["labels"] for sample in samples], True, IGNORED),
        "answer_start": torch.tensor([sample["answer_start"] for sample in samples]),
    }


def pairs(
    root: str,
    tokenizer: str,
    revision: str | None = None,
    max_length: Count = 1024,
    val_fraction: Fraction = 0.1,
    test_fraction: Fraction = 0.0,
    trained_on: Mapping[str, Any] | None = None,
) -> Data:
    """`root` is one file, or a folder with files named train, and perhaps val and test."""
    loaded = _load_tokenizer(tokenizer, revision)
    needs_template = not loaded.chat_template
    loaded.chat_template = loaded.chat_template or PLAIN_TEMPLATE
    limit = min(max_length, loaded.model_max_length)
    sets: dict[str, Any] = {
        k: Examples(path, loaded, limit) for k, path in _files(Path(root)).items()
    }
    data = from_datasets(
        **sets,
        collate=partial(padded, padding=loaded.eos_token_id),
        val_fraction=val_fraction,
        test_fraction=test_fraction,
        trained_on=None if trained_on is None else dict(trained_on),
    )
    info = {"tokenizer": tokenizer, "tokenizer_revision": revision}
    if needs_template and sets["train"].has_chats:
        info["chat_template"] = PLAIN_TEMPLATE
    return replace(data, info=info)


def _files(root: Path) -> dict[str, Path]:
    if root.is_file():
        return {"train": root}
    found: dict[str, Path] = {}
    for path in sorted(root.iterdir()):
        name = SPLITS.get(path.stem.lower())
        if name and path.suffix.lower() in rows.SUFFIXES and found.setdefault(name, path) != path:
            raise Refused(f"{root} has both {found[name].name} and {path.name}. Keep one.")
    if "train" not in found:
        raise Refused(f"{root} has no train.jsonl, train.csv or train.parquet. Name one file.")
    return found


def _load_tokenizer(name: str, revision: str | None) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
    except (OSError, ValueError) as error:
        raise Refused(
            f"The tokenizer of {name} cannot be loaded: {first_line(error)}\n"
            "model.name must be a name on the Hugging Face hub, or a folder with a model."
        ) from None
    if tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refused(f"{name} has no tokenizer with a token that ends a text. Choose another.")
    return tokenizer
