"""Files of tokens, read as one long array: those of scripts/make_tokens.py, and nanoGPT's."""

import pickle
import zlib
from bisect import bisect_right
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from ...utils import files
from ...utils.errors import Refused

INDEX = "tokens.json"  # the script writes it, and it writes the tokenizer to TOKENIZER
TOKENIZER = "tokenizer"
GPT2_VOCAB_SIZE = 50_257  # nanoGPT's files without a meta.pkl
LLM_C_MARK, LLM_C_HEADER = (20240520).to_bytes(4, "little"), 1024
PROBES = 32


@lru_cache(maxsize=256)  # each map keeps its file open
def _mapped(path: Path, dtype: str, offset: int, _version: int) -> np.ndarray:
    return np.memmap(path, dtype, mode="r", offset=offset)


class Shards:
    """It has a length, and gives slices."""

    def __init__(self, paths: list[Path], dtype: str, vocab_size: int) -> None:
        self.vocab_size, self.shards, sizes = vocab_size, [], []
        for path in paths:
            with path.open("rb") as file:
                offset = LLM_C_HEADER if file.read(4) == LLM_C_MARK else 0
            status = path.stat()
            size, rest = divmod(status.st_size - offset, np.dtype(dtype).itemsize)
            if rest:
                raise Refused(f"{path} is cut short, or does not hold {dtype} tokens.")
            if size > 0:
                self.shards.append((path, dtype, offset, status.st_mtime_ns))
                sizes.append(size)
        self.starts = list(accumulate(sizes, initial=0))

    def __len__(self) -> int:
        return self.starts[-1]

    def __getitem__(self, wanted: slice) -> np.ndarray:
        start, stop, pieces = wanted.start, min(wanted.stop, len(self)), []
        while start < stop:
            number = bisect_right(self.starts, start) - 1
            first = self.starts[number]
            pieces.append(_mapped(*self.shards[number])[start - first : stop - first])
            if (highest := pieces[-1].max()) >= self.vocab_size:
                raise Refused(
                    f"{self.shards[number][0]} holds the token {highest}, but the vocabulary has "
                    f"{self.vocab_size}. Set data.vocab_size, in a new run."
                )
            start += len(pieces[-1])
        return np.concatenate(pieces)

    def checksum(self) -> int:
        """Of its length and a few passages, so that it is quick at any size."""
        starts = {len(self) * number // PROBES for number in range(PROBES) if len(self)}
        passages = b"".join(self[start : start + 64].tobytes() for start in sorted(starts))
        return zlib.crc32(passages + str(len(self)).encode())


@dataclass(frozen=True)
class Source:
    train: Shards
    val: Shards
    vocab_size: int
    tokenizer: Path | None
    tokenizer_hash: str  # empty, if the files do not say what their tokens mean


def holds_tokens(folder: Path) -> bool:
    return (folder / INDEX).exists() or any(_files(folder, "train") + _files(folder, "val"))


def open_source(folder: Path, vocab_size: int | None, dtype: str | None) -> Source:
    index = files.read_json(folder / INDEX)
    if (folder / INDEX).exists():
        if "sizes" not in index:
            raise Refused(f"{folder} is not finished. Give make_tokens.py the same command again.")
        for name, size in index["sizes"].items():
            if not (folder / name).exists() or (folder / name).stat().st_size != size:
                raise Refused(
                    f"{folder / name} is missing or cut short. Delete what is left of it, and give "
                    "make_tokens.py the same command again."
                )
    facts = index or _nanogpts_meta(folder, needed=vocab_size is None)
    vocab_size = vocab_size or facts.get("vocab_size") or GPT2_VOCAB_SIZE
    known = facts.get("dtype") or dtype
    dtype = known or ("uint16" if vocab_size <= 2**16 else "uint32")
    train, val = (Shards(_files(folder, part), dtype, vocab_size) for part in ("train", "val"))
    if not known and dtype == "uint16" and len(train) >= 256 and _has_high_halves(train[0:256]):
        raise Refused(
            f"Every second token in {folder} is near 0, so its files seem to hold 32-bit tokens. "
            "Say which they are: data.dtype=uint32 or data.dtype=uint16."
        )
    tokenizer = folder / TOKENIZER if index else None
    return Source(train, val, vocab_size, tokenizer, facts.get("tokenizer", ""))


def _has_high_halves(numbers: np.ndarray) -> bool:
    return bool(numbers[1::2].max() <= 3 < numbers[::2].max())


def _files(folder: Path, part: str) -> list[Path]:
    """Such as train.bin, train_00003.bin and fineweb_train_000003.bin."""
    return sorted(path for path in folder.glob("*.bin") if part in path.stem.lower().split("_"))


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}")


def _nanogpts_meta(folder: Path, needed: bool) -> dict[str, Any]:
    try:
        with (folder / "meta.pkl").open("rb") as file:
            meta: Any = _PlainValues(file).load()
        meanings = ascii(sorted(meta["itos"].items())).encode() if "itos" in meta else b""
        tokenizer = f"{zlib.crc32(meanings):08x}" if meanings else ""
        return {"vocab_size": int(meta["vocab_size"]), "tokenizer": tokenizer}
    except FileNotFoundError:
        return {}
    except (pickle.UnpicklingError, EOFError, KeyError, TypeError, AttributeError) as error:
        if needed:
            raise Refused(
                f"{folder}/meta.pkl was not read ({error}). Set data.vocab_size."
            ) from None
        return {}
