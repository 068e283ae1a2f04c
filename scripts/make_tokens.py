"""Turns text, JSONL or Parquet files into the token shards that `data=tokens` reads.

    python scripts/make_tokens.py corpus/ --out tokens/web --tokenizer openai-community/gpt2

A text file is one document, and so is each row of the other kinds. It gets the tokenizer's start
token, if that adds one, and its end-of-text token. If all files are named for splits, such as
train.jsonl and val.jsonl, they keep them. After a kill, the same command goes on where it was.
It needs the extra `hf`.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import runpy
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from rich.console import Console
from rich.progress import DownloadColumn, Progress

if "instep" not in sys.modules:
    runpy.run_path(str(Path(__file__).resolve().parents[1] / "src" / "bootstrap.py"))["adopt"]()

from instep.data.tokens.sources import INDEX, TOKENIZER, open_source
from instep.loading.split_names import splits_of
from instep.loading.tables import parquet_file
from instep.utils import files, host, signals
from instep.utils.errors import Refused, first_line

KINDS = {
    ".txt": "text",
    ".md": "text",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
}
TEXT_AT_ONCE = 2**18  # bytes; a tokenizer needs a hundred times that in memory
LARGEST_ROW = 2**25  # bytes, of a line or a row
VAL_BYTES, LARGEST_VAL_FRACTION = 8 * 2**20, 0.05

tokenizer: Any = None  # the workers are forked once it is loaded


@dataclass(frozen=True)
class Piece:
    """The lines of a file that begin in a range of bytes, or one row group of a Parquet file."""

    path: Path
    start: int
    size: int  # bytes
    row_group: int | None = None


class Text(NamedTuple):
    content: str
    begins: bool = True  # a document. A long text file comes in parts
    ends: bool = True


def find_files(inputs: list[Path], out: Path) -> list[Path]:
    found = []
    for given in (path.resolve() for path in inputs):
        if given.is_dir():
            inside = (p for p in given.rglob("*") if p.is_file() and not p.is_relative_to(out))
            shown = [p for p in inside if "/." not in f"/{p.relative_to(given)}"]
            found += sorted(p for p in shown if p.suffix.lower() in KINDS)
            if others := {p.suffix or p.name for p in shown if p.suffix.lower() not in KINDS}:
                print(f"In {given}, these kinds of files are left out: {' '.join(sorted(others))}")
        elif given.is_file() and given.suffix.lower() in KINDS:
            found.append(given)
        else:
            problem = f"must end in {', '.join(KINDS)}" if given.exists() else "does not exist"
            raise Refused(f"{given} {problem}.")
    if not any(path.stat().st_size for path in found):
        raise Refused(f"There is no text to read. Give files that end in {', '.join(KINDS)}.")
    return list(dict.fromkeys(found))


def by_split(paths: list[Path]) -> dict[str, list[Path]]:
    """All is training text, unless some files are named for another split than the rest."""
    home = Path(os.path.commonpath([path.parent for path in paths]))
    splits = list(splits_of([path.relative_to(home).as_posix() for path in paths]).values())
    held_out = [p for p, split in zip(paths, splits, strict=True) if split in ("val", "test")]
    # A corpus may have a document such as test_plan.md.
    are_documents = "train" not in splits and all(
        KINDS[p.suffix.lower()] == "text" for p in held_out
    )
    if are_documents or not held_out or len(set(splits)) == 1:
        return {"train": paths}
    if None in splits:
        raise Refused(
            f"{paths[splits.index(None)]} is named for no split, though other files are. Put "
            "train, val or test into each file's name, or into none."
        )
    return {name: [p for p, s in zip(paths, splits, strict=True) if s == name] for name in splits}


def cut_into_shards(paths: list[Path], shard_bytes: int) -> list[list[Piece]]:
    """From the files alone, so the result does not depend on the number of workers."""
    shards: list[list[Piece]] = [[]]
    filled = 0
    for piece in chain.from_iterable(pieces_of(path, shard_bytes) for path in paths):
        if filled >= shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(piece)
        filled += piece.size
    return shards


def pieces_of(path: Path, shard_bytes: int) -> list[Piece]:
    if KINDS[path.suffix.lower()] == "parquet":
        groups = parquet_file(path).metadata
        sizes = [groups.row_group(n).total_byte_size for n in range(groups.num_row_groups)]
        return [Piece(path, 0, size, row_group) for row_group, size in enumerate(sizes)]
    size = path.stat().st_size
    return [Piece(path, n, min(shard_bytes, size - n)) for n in range(0, size, shard_bytes)]


def lines_of(piece: Piece) -> Iterator[tuple[int, str]]:
    """Each with the place in the file at which it begins."""
    with piece.path.open("rb") as file:
        if piece.start:  # the line under way belongs to the piece before
            file.seek(piece.start - 1)
            file.readline(LARGEST_ROW + 1)
        end = piece.start + piece.size
        while (place := file.tell()) < end and (line := file.readline(LARGEST_ROW + 1)):
            if len(line) > LARGEST_ROW:
                raise too_large(line_at(piece.path, place))
            try:
                text = line.decode("utf-8-sig").replace("\r\n", "\n")
            except UnicodeError:
                text = "\0"
            if "\0" in text:
                raise Refused(f"{line_at(piece.path, place)} is not UTF-8 text. Save it as UTF-8.")
            yield place, text


def too_large(where: str) -> Refused:
    return Refused(f"{where} has over {LARGEST_ROW // 2**20} MiB. Cut it into several.")


def line_at(path: Path, place: int) -> str:
    with path.open("rb") as file:
        blocks = (file.read(min(2**24, place - start)) for start in range(0, place, 2**24))
        return f"{path}, line {1 + sum(block.count(10) for block in blocks)}"


def texts_of(piece: Piece, column: str) -> Iterator[Text]:
    kind = KINDS[piece.path.suffix.lower()]
    if kind == "parquet":
        file = parquet_file(piece.path)
        names = [find_column(file.schema_arrow.names, column, str(piece.path))]
        for batch in file.iter_batches(256, row_groups=[piece.row_group], columns=names):
            for value in batch.column(0).to_pylist():
                if not isinstance(value, str | None):
                    raise Refused(f"{piece.path}: the column {column} does not hold text.")
                if len(value or "") > LARGEST_ROW:
                    raise too_large(f"{piece.path}: a row in row group {piece.row_group}")
                if value:
                    yield Text(value)
    elif kind == "jsonl":
        for place, line in lines_of(piece):
            if line.strip() and (text := text_in_row(line, column, piece.path, place)):
                yield Text(text)
    else:
        lines, size, is_first = [], 0, piece.start == 0
        for _, line in lines_of(piece):
            lines.append(line)
            size += len(line)
            if size > TEXT_AT_ONCE:
                yield Text("".join(lines), is_first, ends=False)
                lines, size, is_first = [], 0, False
        is_last = piece.start + piece.size == piece.path.stat().st_size
        yield Text("".join(lines), is_first, is_last)


def text_in_row(line: str, column: str, path: Path, place: int) -> str:
    try:
        row = json.loads(line)
        text = row[
            column if column in row else find_column(list(row.keys()), column, line_at(path, place))
        ]
        return "" if text is None else text.encode().decode()  # half an emoji is no text
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Refused(f"{line_at(path, place)} is no JSON object with text in {column}.") from None


def find_column(names: list[str], column: str, where: str) -> str:
    if found := [name for name in names if name.strip().lower() == column.lower()]:
        return column if column in found else found[0]
    raise Refused(f"{where} has no column {column}, only {', '.join(names)}. Set --column.")


def tokens_of(texts: list[Text], start: list[int]) -> Iterator[list[int]]:
    """SentencePiece puts a space before each text. So a later part is read after a line break."""
    options = {"add_special_tokens": False, "verbose": False}
    lead = tokenizer("\n", **options).input_ids
    rows = tokenizer(["\n" * (not text.begins) + text.content for text in texts], **options)
    for tokens, text in zip(rows.input_ids, texts, strict=True):
        if not text.begins:
            has_lead = tokens[: len(lead)] == lead  # or it has become one with what follows
            tokens = tokens[len(lead) :] if has_lead else tokenizer.encode(text.content, **options)
        yield start * text.begins + tokens + [tokenizer.eos_token_id] * text.ends


def write_shard(pieces: list[Piece], paths: list[Path], index: dict[str, Any]) -> None:
    """With two paths, the first gets the end of the shard, for validation. It is written first."""
    texts = chain.from_iterable(texts_of(piece, index["column"]) for piece in pieces)
    parts = [np.zeros(0, index["dtype"])]
    while batch := list(islice(texts, 64)):
        parts += [np.array(row, index["dtype"]) for row in tokens_of(batch, index.get("start", []))]
    tokens = np.concatenate(parts)
    held = round(len(tokens) * index["val_fraction"]) if len(paths) == 2 else 0
    cut = len(tokens) - held
    # At the end of a document, if there is one near by.
    nearby = np.flatnonzero(tokens[max(cut - held, 0) : cut] == tokenizer.eos_token_id)
    if len(nearby):
        cut = max(cut - held, 0) + nearby[-1] + 1
    for path, part in zip(paths, [tokens[cut:], tokens[:cut]][-len(paths) :], strict=True):
        with files.replacing(path) as temporary:
            part.tofile(temporary)
            files.flush(temporary)


def set_up_worker(parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signals.exit_with_parent(parent)


def load_tokenizer(name: str) -> Any:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the workers use the cores
    try:
        from transformers import AutoTokenizer

        loaded = AutoTokenizer.from_pretrained(name)
    except ImportError:
        raise Refused("This script needs an extra: pip install '.[hf]'") from None
    except (OSError, ValueError) as error:
        raise Refused(f"The tokenizer {name} cannot be loaded: {first_line(error)}") from None
    if loaded.eos_token_id is None:  # as BERT's
        loaded.eos_token = loaded.sep_token
    if loaded.eos_token_id is None:
        raise Refused(f"The tokenizer {name} has no token that ends a text. Choose another.")
    return loaded


def open_folder(out: Path, index: dict[str, Any]) -> None:
    """Takes a new folder, or one that the same command has begun."""
    stored = files.read_json(out / INDEX)
    stored.pop("sizes", None)
    hashes = stored.pop("hashes", {})
    if stored != index and any(not path.name.startswith(".") for path in out.iterdir()):
        other = ", ".join(key for key in index if stored and stored.get(key) != index[key])
        content = f"tokens with other {other}" if other else "other files"
        raise Refused(f"{out} holds {content}. Choose a new --out.")
    kept = {name: hashed for name, hashed in hashes.items() if (out / name).exists()}
    files.write_text(out / INDEX, files.to_json(index | {"hashes": kept}, indent=2))
    tokenizer.save_pretrained(out / TOKENIZER)
    for path in out.glob(".*.tmp"):
        path.unlink()


def write_shards(
    shards: list[list[Piece]], names: list[list[Path]], index: dict[str, Any], workers: int
) -> None:
    sizes = [sum(piece.size for piece in shard) for shard in shards]
    left = [n for n, paths in enumerate(names) if not all(map(Path.exists, paths))]
    if len(left) < len(shards):
        print(f"{len(shards) - len(left)} of {len(shards)} shards are already done.", flush=True)
    forks, console = multiprocessing.get_context("fork"), Console()
    pool = ProcessPoolExecutor(min(workers, len(left) or 1), forks, set_up_worker, (os.getpid(),))
    try:
        jobs = {pool.submit(write_shard, shards[n], names[n], index): n for n in left}
        with Progress(*Progress.get_default_columns(), DownloadColumn(), console=console) as bar:
            done = sum(sizes) - sum(sizes[n] for n in left)
            task = bar.add_task("Tokenizing", total=sum(sizes), completed=done)
            for count, job in enumerate(as_completed(jobs), len(shards) - len(left) + 1):
                job.result()
                bar.advance(task, sizes[jobs[job]])
                if not console.is_terminal:
                    print(f"{count} of {len(shards)} shards", flush=True)
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
        pool.shutdown(cancel_futures=True)


def finish(out: Path, paths: list[Path]) -> None:
    """Records the size and the hash of each shard, so that a run notices any change."""
    index = files.read_json(out / INDEX) | {"sizes": {p.name: p.stat().st_size for p in paths}}
    files.write_text(out / INDEX, files.to_json(index, indent=2))
    source = open_source(out, None, None, ignore=())
    index["hashes"] = {path.name: hashed for path, hashed in source.hashes.items()}
    files.write_text(out / INDEX, files.to_json(index, indent=2))
    counts = (f"{len(shards):,} for {part}" for part, shards in source.parts.items() if len(shards))
    print(f"The tokens are in {out}: {', '.join(counts)}")


def make_tokens(arguments: argparse.Namespace) -> None:
    global tokenizer
    out = arguments.out.resolve()
    paths = find_files(arguments.inputs, out)
    tokenizer = load_tokenizer(arguments.tokenizer)
    shards, names, splits = [], [], by_split(paths)
    for split, own in splits.items():
        parts = ["val", "train"] if split == "train" and "val" not in splits else [split]
        for n, shard in enumerate(cut_into_shards(own, max(int(arguments.shard_mib * 2**20), 1))):
            shards.append(shard)
            names.append([out / f"{part}_{n:05d}.bin" for part in parts])
    fraction, total = arguments.val_fraction, sum(piece.size for piece in chain(*shards))
    seen = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    vocabulary = tokenizer.get_vocab()
    index = {
        "inputs": hashlib.sha256(ascii(seen).encode()).hexdigest()[:16],
        "tokenizer": hashlib.sha256(ascii(sorted(vocabulary.items())).encode()).hexdigest()[:16],
        "vocab_size": max(vocabulary.values()) + 1,
        "dtype": "uint16" if max(vocabulary.values()) < 2**16 else "uint32",
        "column": arguments.column,
        "shard_mib": arguments.shard_mib,
        "val_fraction": min(VAL_BYTES / total, LARGEST_VAL_FRACTION)
        if fraction is None
        else fraction,
    }
    if tokenizer("a").input_ids[0] != tokenizer("a", add_special_tokens=False).input_ids[0]:
        index["start"] = tokenizer("a").input_ids[:1]
    if len(splits) > 1:
        index["splits"] = sorted(splits)
    out.mkdir(parents=True, exist_ok=True)
    with files.one_at_a_time(out):
        open_folder(out, index)
        write_shards(shards, names, index, arguments.workers)
        finish(out, list(chain(*names)))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("inputs", nargs="+", type=Path, help="files, or folders to search")
    parser.add_argument("--out", type=Path, required=True, help="a new folder")
    parser.add_argument("--tokenizer", required=True, help="a name on the hub, or a folder")
    parser.add_argument("--column", default="text", help="of JSONL and Parquet; by default text")
    parser.add_argument(
        "--val-fraction", type=float, help="by default 0.05, but at most 8 MiB of text"
    )
    parser.add_argument("--shard-mib", type=float, default=32, help="of text; by default 32")
    parser.add_argument("--workers", type=int, default=host.usable_cores())
    arguments = parser.parse_args()
    if (
        not 0 <= (arguments.val_fraction or 0) < 1
        or min(arguments.shard_mib, arguments.workers) <= 0
    ):
        parser.error("--val-fraction must be from 0 to below 1, and the other numbers above 0")
    try:
        make_tokens(arguments)
    except (Refused, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from here.", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
