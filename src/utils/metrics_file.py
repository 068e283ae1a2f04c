"""Reads metrics.jsonl. It may have millions of lines, so only those that are wanted are parsed."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Values = dict[str, Any]
_AS_WRITTEN = re.compile(rb'\{"step": (\d+), [^\0{]*\}\n')


def lines(path: Path) -> Iterator[tuple[int | None, bytes]]:
    """Each line with its step. That is None if a kill or a power cut has broken the line."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for line in file:
            if found := _AS_WRITTEN.fullmatch(line):
                yield int(found[1]), line
            else:
                yield _parsed(line).get("step"), line.removesuffix(b"\n") + b"\n"


def _parsed(line: bytes) -> Values:
    try:
        values = json.loads(line)
    except ValueError:
        return {}
    return values if isinstance(values, dict) and "step" in values else {}


def read(path: Path) -> Iterator[Values]:
    return filter(None, (_parsed(line) for _, line in lines(path)))


def last_step(path: Path) -> int:
    return max((step or 0 for step, _ in lines(path)), default=0)


def at_step(path: Path, wanted: int) -> Values:
    return next((_parsed(line) for step, line in lines(path) if step == wanted), {})


@dataclass
class _EvenSample:
    """Every `stride`-th line of one kind."""

    kept: list[bytes] = field(default_factory=list)
    seen: int = 0
    stride: int = 1
    last: bytes = b""


def thinned(path: Path, limit: int) -> list[Values]:
    """Up to `limit` evenly spaced lines of each kind, and its last. So rare metrics stay whole."""
    kinds: dict[bytes, _EvenSample] = defaultdict(_EvenSample)
    for _, line in lines(path):
        sample = kinds[line.translate(None, b"0123456789.+-enul")]  # what is left of the names
        if sample.seen % sample.stride == 0:
            sample.kept.append(line)
            if len(sample.kept) > limit:
                sample.kept, sample.stride = sample.kept[::2], 2 * sample.stride
        sample.seen, sample.last = sample.seen + 1, line
    chosen = dict.fromkeys(line for each in kinds.values() for line in (*each.kept, each.last))
    return sorted(filter(None, map(_parsed, chosen)), key=lambda values: values["step"])
