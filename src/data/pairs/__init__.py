"""`data=pairs`: prompts with their answers, or chats, as tokens for `experiment=sft`."""

from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from ...engine.data import Data, Split
from ...utils.errors import Refused, first_line
from ...utils.logging.console import warn
from ...utils.rules import Count, Fraction
from ..identity.by_hash import Hashes
from ..identity.by_position import Positions
from ..identity.source import Source
from ..loaders import context, splitting
from ..loaders.indexed import IndexedSplit
from ..loaders.split_names import SPLITS, files_by_split, split_of
from .chats import PLAIN_TEMPLATE
from .examples import IGNORED, Examples, Rules
from .tables import SUFFIXES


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
        rules = Rules(limit, too_long or "drop", ("*", "weight"), as_older_run=True)
    else:
        rules = Rules(limit, too_long, tuple(ignore or ()), as_older_run=False)
    files = _files(Path(root), ignore or (), is_older)
    sets = {name: Examples(paths, loaded, rules) for name, paths in files.items()}

    # Whoever brings a validation set has made the splits, and keeps all of the training set.
    train, sources = sets["train"], {k: _source(v, loaded, is_older) for k, v in sets.items()}
    cuts = _cut(train, 0 if "val" in sets else val_fraction, test_fraction * (len(sets) == 1))
    if trained_on is not None:
        cuts["all"] = np.arange(len(train))
    elif "val" in cuts and not len(cuts["val"]) and context.current().stored is None:
        raise Refused(
            "All rows have the same prompt, so no validation set can be cut from them. Give a file "
            "named val, or set data.val_fraction=0."
        )
    splits = {name: sources["train"].cut(positions) for name, positions in cuts.items()}
    splits |= {k: sources[k].cut(np.arange(len(v))) for k, v in sets.items() if k != "train"}

    facts = [each.facts for each in sets.values()]
    info: dict[str, Any] = {"tokenizer": tokenizer, "tokenizer_revision": revision}
    info["tokenizer_subfolder"] = options.get("subfolder")
    info["stop_tokens"] = sorted({token for each in facts for token in each["stop_tokens"]})
    if not is_older:
        info |= {key: max(each[key] for each in facts) for key in ("longest_row", "highest_token")}
    if needs_template and train.facts["has_chats"]:
        info["chat_template"] = PLAIN_TEMPLATE
    return Data(splits, info)


def _cut(train: Examples, val_fraction: float, test_fraction: float) -> dict[str, np.ndarray]:
    rest, test = splitting.cut_groups(train.groups, test_fraction)
    kept, val = splitting.cut_groups(train.groups[rest], val_fraction)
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
    return Hashes(examples.hashes, examples.prompts, examples.names, select)


def padded(samples: list[dict[str, Any]], padding: int) -> dict[str, torch.Tensor]:
    """To the batch's own longest row, on the right."""
    return {
        "input_ids": pad_sequence([sample["input_ids"] for sample in samples], True, padding),
        "labels": pad_sequence([sample["labels"] for sample in samples], True, IGNORED),
        "answer_start": torch.tensor([sample["answer_start"] for sample in samples]),
    }


def _files(root: Path, ignore: Collection[str], is_older: bool) -> dict[str, list[Path]]:
    if root.is_file():
        return {"train": [root]}
    inside = (path for each in root.glob("*/") if split_of(each.name) for path in each.iterdir())
    paths = [path for path in (*root.iterdir(), *inside) if path.suffix.lower() in SUFFIXES]
    if is_older:
        names = SPLITS.keys() - {"eval", "evaluation"}
        paths = [path for path in paths if path.parent == root and path.stem.lower() in names]
    found = files_by_split(root, paths, [*ignore, "*dataset_info*.json"])
    stems: dict[Path, Path] = {}
    for path in (path for paths in found.values() for path in paths):
        if (twin := stems.setdefault(path.with_suffix(""), path)) != path:
            raise Refused(f"{root} has both {twin.name} and {path.name}. Keep one.")
    if "train" not in found:
        raise Refused(f"{root} has no train.jsonl, train.csv or train.parquet. Name one file.")
    return found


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
