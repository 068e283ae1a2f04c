"""`data=tokens`: billions of tokens, mapped from their files, from one source or a mixture."""

import hashlib
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Literal

from torch.utils.data import ConcatDataset

from ...engine.data import Data, Split
from ...loading import context as run
from ...loading.indexed import IndexedSplit
from ...loading.split_names import matches
from ...utils.errors import Refused, did_you_mean, first_few
from ...utils.rules import Count
from ..text import Windows
from .mixture import MixedSplit, WeighedSplit, in_proportion
from .sources import PARTS, Source, holds_tokens, open_source


def tokens(
    root: str,
    context: Count = 256,
    weights: dict[str, float] | None = None,
    not_in_val: list[str] | None = None,
    ignore: list[str] | None = None,
    vocab_size: Count | None = None,
    dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None,
    trained_on: Mapping[str, Any] | None = None,
) -> Data:
    """`root` holds token files, or a folder of them for each source."""
    ignore, is_older = ignore or [], run.current().is_older_than("shards")
    if is_older:
        ignore = [*ignore, *_unknown_to_older_runs(Path(root))]
    if trained_on:  # an evaluation, perhaps of one source alone
        weights = None if holds_tokens(Path(root), ignore) else weights
        if context > trained_on["context"]:
            raise Refused(
                f"The model was trained on less. Set data.context={trained_on['context']}."
            )
    sources = {
        name: open_source(path, vocab_size, dtype, ignore)
        for name, path in _folders(Path(root), weights, ignore).items()
    }
    hashes = {each.tokenizer_hash for each in sources.values()} - {""}
    if len(hashes) > 1 or len({each.vocab_size for each in sources.values()}) > 1:
        raise Refused(f"The sources in {root} have different tokenizers. Make them with one.")
    train, val, test = (_windows(sources, part, context) for part in PARTS)
    shares = weights or {name: len(part) for name, part in train.items()}
    mixed = {name: shares[name] for name in sources if shares.get(name)}
    if empty := [name for name in mixed if name not in train]:
        raise Refused(
            f"{Path(root, empty[0])} has no training tokens. Take it out of data.weights."
        )

    splits: dict[str, Split] = {}
    if mixed:
        splits["train"] = MixedSplit([train[name] for name in mixed], list(mixed.values()))
    scored = mixed or dict.fromkeys(sources, 1)
    in_val = {name: share for name, share in scored.items() if name not in (not_in_val or ())}
    if val and (lacking := [name for name in in_val if name not in val]) and not is_older:
        raise Refused(
            f"{Path(root, lacking[0])} has no validation tokens, so val would not be the mixture. "
            f"Give it some, or add 'data.not_in_val=[{','.join(lacking)}]'."
        )
    for part, windows, counted in (("val", val, in_val), ("test", test, scored)):
        if len(sources) > 1:
            splits |= _held_out(part, windows, counted, is_older)
        elif windows:
            splits[part] = IndexedSplit(next(iter(windows.values())))
    if trained_on and mixed and not (val or test):  # new tokens with no such part are scored whole
        splits["all"] = IndexedSplit(ConcatDataset([train[name] for name in mixed]))

    first = next(iter(sources.values()))
    shards = {path: hashed for each in sources.values() for path, hashed in each.hashes.items()}
    if not (trained_on or is_older):
        _check_unchanged(shards)
    info: dict[str, Any] = {"vocabulary": first.vocab_size, "shards": list(shards.values())}
    info |= {"context": context, "tokens_per_sample": context}
    info |= {"tokenizer": str(first.tokenizer)} if first.tokenizer else {}
    info |= {"tokenizer_hash": min(hashes)} if hashes else {}
    fingerprint = hashlib.sha256("".join(shards.values()).encode()).hexdigest()[:16]
    if is_older:
        parts = (each.parts[part] for each in sources.values() for part in ("train", "val"))
        fingerprint = "-".join(f"{part.checksum():08x}" for part in parts)
    return Data(splits, info, fingerprint)


def _windows(sources: Mapping[str, Source], part: str, context: int) -> dict[str, Windows]:
    """Of the sources that have this part."""
    found = {name: Windows(each.parts[part], context, False) for name, each in sources.items()}
    return {name: windows for name, windows in found.items() if len(windows)}


def _held_out(
    part: str, windows: Mapping[str, Windows], shares: Mapping[str, float], is_older: bool
) -> dict[str, Split]:
    """A split for each source, and one for their mixture."""
    own = {f"{part}_{name}": IndexedSplit(each) for name, each in windows.items()}
    weights = {f"{part}_{name}": share for name, share in shares.items() if name in windows}
    if not weights or (len(weights) < len(shares) and not is_older):
        return dict(own)
    mix = in_proportion if is_older else WeighedSplit
    return {part: mix({name: own[name] for name in weights}, weights), **own}


def _check_unchanged(shards: Mapping[Path, str]) -> None:
    stored = run.current().stored
    known = set(stored["info"]["shards"] if stored else shards.values())
    if changed := [str(path) for path, hashed in shards.items() if hashed not in known]:
        raise Refused(
            f"The data has changed since the run was saved:{first_few(changed)}\nRestore it, name "
            "new files in data.ignore, or start a new run from these weights with init_from=."
        )


def _unknown_to_older_runs(root: Path) -> list[str]:
    paths = [*root.glob("*.bin"), *root.glob("*/*.bin")]
    return [p.name for p in paths if not {"train", "val"} & set(p.stem.lower().split("_"))]


def _folders(root: Path, weights: Any, ignore: Collection[str]) -> dict[str, Path]:
    inside = (path for path in sorted(root.glob("[!.]*/")) if not matches(path.name, ignore))
    folders = {path.name: path for path in inside if holds_tokens(path, ignore)}
    if root.is_dir() and holds_tokens(root, ignore):
        if weights:
            raise Refused(f"data.weights needs a folder for each source, and {root} is one source.")
        if folders and run.current().stored is None:
            raise Refused(
                f"{root} has token files of its own, and more in {min(folders)}/. Give each source "
                f"a folder, or add 'data.ignore=[{','.join(folders)}]'."
            )
        return {"": root}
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
