"""A folder of token files, checked before any of them is trained on."""

import pickle
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ...loading.split_names import files_by_split, matches
from ...utils import files
from ...utils.errors import Refused
from .shards import Shard, Shards, surveys

INDEX = "tokens.json"  # the script writes it, and it writes the tokenizer to TOKENIZER
TOKENIZER = "tokenizer"
GPT2_VOCAB_SIZE = 50_257  # nanoGPT's files without a meta.pkl
PARTS = ("train", "val", "test")
HOW_TO_MEND = "Delete what is left of it, and give make_tokens.py the same command again."


@dataclass(frozen=True)
class Source:
    parts: dict[str, Shards]  # for each of PARTS; it may be empty
    hashes: dict[Path, str]  # of each shard, in order
    vocab_size: int
    tokenizer: Path | None
    tokenizer_hash: str  # empty, if the files do not say what their tokens mean


def holds_tokens(folder: Path, ignore: Collection[str] = ()) -> bool:
    shown = (path for path in folder.glob("[!.]*.bin") if not matches(path.name, ignore))
    return (folder / INDEX).exists() or any(shown)


def open_source(
    folder: Path, vocab_size: int | None, dtype: str | None, ignore: Collection[str]
) -> Source:
    index = _index(folder)
    facts = index or _nanogpts_meta(folder, needed=vocab_size is None)
    vocab_size = vocab_size or facts.get("vocab_size")
    stated = facts.get("dtype") or dtype
    dtype = stated or ("uint16" if (vocab_size or GPT2_VOCAB_SIZE) <= 2**16 else "uint32")
    found = files_by_split(folder, folder.glob("*.bin"), ignore)
    shards = {part: [Shard.open(path, dtype) for path in found.get(part, ())] for part in PARTS}
    every = [shard for part in PARTS for shard in shards[part]]
    vocab_size = vocab_size or max([GPT2_VOCAB_SIZE, *(each.vocab_size or 0 for each in every)])
    for shard in every if not index else ():
        # Small 16-bit tokens can look like 32-bit ones, so there the user has the last word.
        if (wider := shard.wider_dtype()) and (stated, wider) != ("uint16", "uint32"):
            raise Refused(
                f"Read as {shard.dtype}, every second token in {shard.path} is near 0. The file "
                f"seems to hold wider numbers: set data.dtype={wider}."
            )

    hashes = {}
    for shard, survey in zip(every, surveys(every), strict=True):
        hashes[shard.path] = survey["hash"]
        if index.get("hashes", {}).get(shard.path.name, survey["hash"]) != survey["hash"]:
            raise Refused(f"{shard.path} has changed since it was made. {HOW_TO_MEND}")
        if survey["highest"] >= vocab_size:
            raise Refused(
                f"{shard.path} holds the token {survey['highest']}, but the vocabulary has "
                f"{vocab_size}. Set data.vocab_size, or check data.dtype."
            )
    parts = {part: Shards(shards[part]) for part in PARTS}
    tokenizer = folder / TOKENIZER if index else None
    return Source(parts, hashes, vocab_size, tokenizer, facts.get("tokenizer", ""))


def _index(folder: Path) -> dict[str, Any]:
    index = files.read_json(folder / INDEX)
    if (folder / INDEX).exists() and "sizes" not in index:
        raise Refused(f"{folder} is not finished. Give make_tokens.py the same command again.")
    for name, size in index.get("sizes", {}).items():
        if not (folder / name).exists() or (folder / name).stat().st_size != size:
            raise Refused(f"{folder / name} is missing or cut short. {HOW_TO_MEND}")
    return index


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
