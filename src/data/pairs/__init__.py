"""`data=pairs`: prompts with their answers, or chats, as tokens for `experiment=sft`."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from ...engine.data import Data, Split
from ...loading import context, splitting
from ...loading.identity.listed import Hashes
from ...loading.identity.probed import Positions
from ...loading.identity.source import Source
from ...loading.indexed import IndexedSplit
from ...utils.errors import Refused, first_line
from ...utils.logging.console import warn
from ...utils.rules import Count, Fraction
from .chats import PLAIN_TEMPLATE
from .examples import IGNORED, Examples, Rules
from .folder import files_in


def pairs(
    root: str,
    tokenizer: str,
    revision: str | None = None,
    tokenizer_options: dict[str, Any] | None = None,
    max_length: Count = 1024,
    too_long: Literal["drop", "cut"] | None = None,
    ignore: list[str] | None = None,
    val_fraction: Fraction = 0.1,
    test_fraction: Fraction = 0.0,
    trained_on: Mapping[str, Any] | None = None,
) -> Data:
    """`root` is one file, or a folder with files named for train, and perhaps val and test."""
    options = {key: value for key, value in (tokenizer_options or {}).items() if value is not None}
    loaded = _load_tokenizer(tokenizer, revision=revision, **options)
    needs_template = not loaded.chat_template
    loaded.chat_template = loaded.chat_template or PLAIN_TEMPLATE
    limit = min(max_length, loaded.model_max_length)
    if is_older := context.current().is_older_than("stop_tokens"):
        warn(
            "This run is of an earlier release, so its data is read as then: without long rows, "
            "further columns, the weights of turns, and files with longer names than train.jsonl."
        )
        rules = Rules(limit, too_long or "drop", ("*", "messages.weight"), as_older_run=True)
    else:
        rules = Rules(limit, too_long, tuple(ignore or ()), as_older_run=False)
    files = files_in(Path(root), ignore or (), is_older)
    if not files or ("train" not in files and trained_on is None):
        raise Refused(f"{root} has no train.jsonl, train.csv or train.parquet. Name one file.")
    sets = {name: Examples(paths, loaded, rules) for name, paths in files.items()}

    # A split that has no file is cut from the training rows.
    has_test = "test" in sets or (is_older and "val" in sets)
    fractions = 0 if "val" in sets else val_fraction, 0 if has_test else test_fraction
    splits: dict[str, Split] = {}
    for name, examples in sets.items():
        source, everything = _source(examples, loaded, is_older), np.arange(len(examples))
        cuts = _cut(examples, *fractions) if name == "train" else {name: everything}
        if name == "train" and trained_on is not None:
            cuts["all"] = everything
        splits |= {part: source.cut(positions) for part, positions in cuts.items()}

    facts = [each.facts for each in sets.values()]
    info: dict[str, Any] = {"tokenizer": tokenizer, "tokenizer_revision": revision}
    info["tokenizer_subfolder"] = options.get("subfolder")
    info["stop_tokens"] = sorted({token for each in facts for token in each["stop_tokens"]})
    if not is_older:
        info |= {key: max(each[key] for each in facts) for key in ("longest_row", "highest_token")}
    if needs_template and any(each["has_chats"] for each in facts):
        info["chat_template"] = PLAIN_TEMPLATE
    return Data(splits, info)


def _cut(train: Examples, val_fraction: float, test_fraction: float) -> dict[str, np.ndarray]:
    openings = train.digests["opening"]
    rest, test = splitting.cut_groups(openings, test_fraction)
    kept, val = splitting.cut_groups(openings[rest], val_fraction)
    if val_fraction and not len(val) and context.current().stored is None:
        raise Refused(
            "All rows have the same prompt, so no validation set can be cut from them. Give a file "
            "named val, or set data.val_fraction=0."
        )
    cuts = {"train": rest[kept]} | ({"val": rest[val]} if val_fraction else {})
    return cuts | ({"test": test} if len(test) else {})


def _source(examples: Examples, tokenizer: Any, is_older: bool) -> Source:
    def select(positions: np.ndarray, training: bool) -> Split:
        collate = partial(padded, padding=tokenizer.eos_token_id)
        split = IndexedSplit(examples, positions, collate=collate)
        split.keeps_order, split.paths = True, [examples.names[each] for each in positions]
        return split

    if is_older:  # that run's record has probes
        return Positions(examples, select)
    return Hashes(examples.digests, examples.names, select)


def padded(samples: list[dict[str, Any]], padding: int) -> dict[str, torch.Tensor]:
    """To the batch's own longest row, on the right."""
    return {
        "input_ids": pad_sequence([sample["input_ids"] for sample in samples], True, padding),
        "labels": pad_sequence([sample["labels"] for sample in samples], True, IGNORED),
        "answer_start": torch.tensor([sample["answer_start"] for sample in samples]),
    }


def _load_tokenizer(name: str, **options: Any) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise Refused(
            f"The tokenizer of {name} cannot be loaded: {first_line(error)}\nmodel.name must be a "
            "name on the Hugging Face hub, or a folder. If it has no tokenizer, set data.tokenizer."
        ) from None
    if tokenizer.eos_token_id is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise Refused(f"{name} has no tokenizer with a token that ends a text. Choose another.")
    return tokenizer
