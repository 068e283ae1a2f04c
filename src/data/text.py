"""`data=text`: a text file as characters. It is encoded once, and all ranks map that one file."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..engine.data import Data
from ..loading.identity.listed import Passages
from ..loading.identity.source import from_source
from ..loading.indexed import IndexedSplit
from ..utils import files
from ..utils.errors import Refused
from ..utils.logging.console import warn
from ..utils.project import cache_folder
from ..utils.rules import Count, Fraction

PADDING = -1  # a target that counts for nothing
CHUNK = 2**22  # characters in memory at once


class Windows(Dataset):
    """Pairs of `context` tokens and the tokens that follow them. Each token is a target once."""

    def __init__(self, tokens: Any, context: int, jitter: bool) -> None:
        self.tokens, self.context, self.jitter = tokens, context, jitter

    def __len__(self) -> int:
        targets = max(len(self.tokens) - 1, 0)
        return targets // self.context if self.jitter else -(-targets // self.context)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = index * self.context
        if self.jitter:  # so that every epoch cuts the text anew
            last_start = len(self.tokens) - self.context - 1
            start = min(start + np.random.randint(self.context), last_start)
        window = np.full(self.context + 1, PADDING)
        piece = self.tokens[start : start + self.context + 1]
        window[: len(piece)] = piece
        return torch.from_numpy(window[:-1].clip(0)), torch.from_numpy(window[1:])


def text(
    root: str,
    context: Count = 64,
    val_fraction: Fraction = 0.1,
    test_fraction: Fraction = 0.0,
    trained_on: Mapping[str, Any] | None = None,
) -> Data:
    """The file's end is held out: first the validation part, then the test part."""
    if not Path(root).is_file():
        raise Refused(f"data=text reads one text file, and data.root {root} is a folder.")
    trained_on = trained_on or {}
    context = trained_on.get("context", context)
    tokens, facts = _encoded(Path(root), trained_on.get("vocabulary"))
    val_start = int(len(tokens) * (1 - val_fraction - test_fraction))
    test_start = int(len(tokens) * (1 - test_fraction))
    parts = {
        "train": tokens[: max(val_start, 0)],
        "val": tokens[val_start:test_start],
        "all": tokens,
    }
    parts |= {"test": tokens[test_start:]} if test_fraction else {}
    if not val_fraction:
        del parts["val"]
    splits = {}
    for name, part in parts.items():
        split = IndexedSplit(Windows(part, context, jitter=name == "train" and not trained_on))
        splits[name] = from_source(split, Passages(part))
    info = {"vocabulary": facts["vocabulary"], "context": context}
    return Data(splits, info, facts["fingerprint"])


def _encoded(path: Path, known: str | None) -> tuple[np.ndarray, dict[str, Any]]:
    status, cache = path.stat(), cache_folder("text")
    key = hashlib.sha256(ascii([str(path), status.st_size, status.st_mtime_ns, known]).encode())
    tokens_file = cache / f"{key.hexdigest()[:24]}.bin"
    with files.one_at_a_time(cache):
        facts = files.read_json(tokens_file.with_suffix(".json"))
        if not (tokens_file.exists() and tokens_file.stat().st_size == facts.get("bytes")):
            facts, table = _vocabulary(path, known)
            try:
                with files.replacing(tokens_file) as temporary, temporary.open("wb") as file:
                    file.writelines(table[codes].tobytes() for codes in _code_points(path))
                facts["bytes"] = tokens_file.stat().st_size
                files.write_text(tokens_file.with_suffix(".json"), json.dumps(facts))
            except OSError as error:
                warn(f"{cache} cannot be written ({error.strerror}), so the text stays in memory.")
                return np.concatenate([table[codes] for codes in _code_points(path)]), facts
    return np.memmap(tokens_file, facts["dtype"], mode="r"), facts


def _vocabulary(path: Path, known: str | None) -> tuple[dict[str, Any], np.ndarray]:
    """The facts of a text, and a table from code points to tokens."""
    seen, digest = np.zeros(0x110000, dtype=bool), hashlib.sha256()
    for codes in _code_points(path):
        seen[codes] = True
        digest.update(codes.tobytes())
    found = "".join(map(chr, np.flatnonzero(seen)))
    if not found or "\0" in found:
        raise Refused(f"{path} is {'not UTF-8 text. Save it as UTF-8' if found else 'empty'}.")
    vocabulary = known or found
    if unknown := sorted(set(found) - set(vocabulary)):
        raise Refused(f"{path} has characters that the model never saw: {''.join(unknown[:40])!r}")
    table = np.zeros(len(seen), dtype=np.min_scalar_type(len(vocabulary)))
    table[[ord(character) for character in vocabulary]] = np.arange(len(vocabulary))
    fingerprint = digest.hexdigest()[:16]
    return {"vocabulary": vocabulary, "dtype": table.dtype.name, "fingerprint": fingerprint}, table


def _code_points(path: Path) -> Iterator[np.ndarray]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            while chunk := file.read(CHUNK):
                yield np.frombuffer(chunk.encode("utf-32-le"), "<u4")
    except UnicodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
