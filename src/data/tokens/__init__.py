"""`data=tokens`: billions of tokens, mapped from their files, from one source or a mixture."""

import re
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch.utils.data import ConcatDataset

from ...engine.data import Data, Plan, Split
from ...utils.errors import Refused, did_you_mean
from ...utils.rules import Count
from ..loaders.indexed import IndexedSplit
from ..text import Windows
from .mixture import Mixture
from .shards import holds_tokens, open_source


class MixedSplit(IndexedSplit):
    order_is_computed = True

    def __init__(self, parts: list[Windows], weights: list[float]) -> None:
        super().__init__(ConcatDataset(parts))
        self.mixture = Mixture([len(part) for part in parts], weights)

    def order(self, plan: Plan, start: int) -> Iterator[np.ndarray]:
        for first in count(start * plan.batch_size, plan.batch_size):
            yield self.mixture.indices(range(first, first + plan.batch_size), plan.seed)


def tokens(
    root: str,
    context: Count = 256,
    weights: dict[str, float] | None = None,
    vocab_size: Count | None = None,
    dtype: Literal["uint16", "uint32"] | None = None,
    trained_on: Mapping[str, Any] | None = None,
) -> Data:
    """`root` holds token files, or a folder of them for each source."""
    if trained_on:  # an evaluation, perhaps of one source alone
        weights = None if holds_tokens(Path(root)) else weights
        if context > trained_on["context"]:
            raise Refused(
                f"The model was trained on less. Set data.context={trained_on['context']}."
            )
    sources = {
        name: open_source(path, vocab_size, dtype)
        for name, path in _folders(Path(root), weights).items()
    }
    hashes = {each.tokenizer_hash for each in sources.values()} - {""}
    if len(hashes) > 1 or len({each.vocab_size for each in sources.values()}) > 1:
        raise Refused(f"The sources in {root} have different tokenizers. Make them with one.")
    train, val = (
        {
            name: Windows(getattr(each, part), context, jitter=False)
            for name, each in sources.items()
        }
        for part in ("train", "val")
    )
    shares = {name: weights[name] if weights else len(train[name]) for name in sources}
    mixed = [name for name in sources if shares[name] > 0]
    if empty := [name for name in mixed if not len(train[name])]:
        raise Refused(
            f"{Path(root, empty[0])} has no training tokens. Take it out of data.weights."
        )
    splits: dict[str, Split] = {}
    if mixed:
        splits["train"] = MixedSplit([train[n] for n in mixed], [shares[n] for n in mixed])
    if scored := [name for name in mixed or sources if len(val[name])]:
        splits["val"] = _in_proportion([val[n] for n in scored], [shares[n] or 1 for n in scored])
    elif trained_on and mixed:  # new tokens with no validation part are scored whole
        splits["all"] = IndexedSplit(ConcatDataset([train[name] for name in mixed]))
    if len(sources) > 1:
        splits |= {f"val_{name}": IndexedSplit(part) for name, part in val.items() if len(part)}

    first = next(iter(sources.values()))
    info = {"vocabulary": first.vocab_size, "context": context, "tokens_per_sample": context}
    tokenizer = {"tokenizer": str(first.tokenizer)} if first.tokenizer else {}
    tokenizer |= {"tokenizer_hash": min(hashes)} if hashes else {}
    checksums = [part.checksum() for each in sources.values() for part in (each.train, each.val)]
    return Data(splits, info | tokenizer, fingerprint="-".join(f"{c:08x}" for c in checksums))


def _in_proportion(parts: list[Windows], weights: list[float]) -> Split:
    """As many samples as the mixture can take from the validation sets, without any twice."""
    if len(parts) == 1:
        return IndexedSplit(parts[0])
    whole: ConcatDataset = ConcatDataset(parts)
    scale = min(len(part) / weight for part, weight in zip(parts, weights, strict=True))
    starts = [0, *whole.cumulative_sizes]
    counts = [max(round(scale * weight), 1) for weight in weights]
    # They take turns, so that trainer.eval_samples gets some of each.
    turns = [
        ((n + 0.5) / size, starts[k] + n) for k, size in enumerate(counts) for n in range(size)
    ]
    return IndexedSplit(whole, [index for _, index in sorted(turns)])


def _folders(root: Path, weights: Any) -> dict[str, Path]:
    if root.is_dir() and holds_tokens(root):
        if weights:
            raise Refused(f"data.weights needs a folder for each source, and {root} is one source.")
        return {"": root}
    folders = {path.name: path for path in sorted(root.glob("*/")) if holds_tokens(path)}
    if not folders:
        raise Refused(
            f"data.root {root} is no folder with token files, such as train.bin. Make them with: "
            "python scripts/make_tokens.py FILES --out FOLDER --tokenizer NAME"
        )
    if weights is not None:
        _check_weights(weights, list(folders))
        folders = {name: path for name, path in folders.items() if name in weights}
    if odd := [name for name in folders if not re.fullmatch(r"[\w-]+", name)]:
        raise Refused(f"The folder {odd[0]!r} names a metric. Use only letters, digits, _ and -.")
    return folders


def _check_weights(weights: Any, names: list[str]) -> None:
    if not isinstance(weights, dict):
        raise Refused(f"Write data.weights by name: 'data.weights={{{names[0]}:1}}'")
    for name, weight in weights.items():
        if name not in names:
            hint = did_you_mean(str(name), names)
            raise Refused(f"data.weights.{name} is no source.{hint} There are: {', '.join(names)}.")
        if type(weight) not in (int, float) or not 0 <= weight < float("inf"):
            raise Refused(f"data.weights.{name} must be a number from 0 up, not {weight}.")
    if not any(weights.values()):
        raise Refused("data.weights gives no source a weight above 0.")
