"""The rows of one split as tokens. They are made once, and all ranks map that one file."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import Dataset

from ...loading.cache import cached
from ...loading.probes import digest
from ...utils.errors import Refused, first_few
from ...utils.logging.console import warn
from . import rows
from .encoding import Encoded, encode, prompt_hashes, special_tokens

IGNORED = -100  # the label of a token that does not count, as in Hugging Face's models


@dataclass(frozen=True)
class Rules:
    max_length: int
    too_long: str | None  # "drop" or "cut"; None refuses
    ignore: tuple[str, ...]
    as_older_run: bool


class Examples(Dataset):
    def __init__(self, paths: list[Path], tokenizer: Any, rules: Rules) -> None:
        code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
        settings = _described(tokenizer), rules, code  # an edit to this folder makes new tokens
        made = cached("pairs", paths, settings, partial(_encode_all, paths, tokenizer, rules))
        _report_long_rows(made["too_long"], tokenizer, rules)
        if not made["names"]:
            raise Refused(f"{paths[0]} has no rows{' that fit' if made['too_long'] else ''}.")
        self.names, self.facts = made["names"], made["facts"]
        self.tokens, self.is_answer = made["tokens"], made["is_answer"]
        self.starts, self.answer_starts = made["starts"].numpy(), made["answer_starts"].numpy()
        self.digests = dict(
            zip(("row", "prompt", "opening"), made["hashes"].numpy().T, strict=True)
        )

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> dict[str, Any]:
        answer_start = int(self.answer_starts[index])
        own = slice(self.starts[index], self.starts[index + 1])
        tokens = self.tokens[own].long()
        labels = tokens.masked_fill(~self.is_answer[own], IGNORED)
        return {"input_ids": tokens, "labels": labels, "answer_start": answer_start}


def _described(tokenizer: Any) -> list[Any]:
    """All that decides which tokens it gives."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    pieces = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    return [pieces, tokenizer.chat_template, tokenizer.special_tokens_map, transformers.__version__]


def _encode_all(paths: list[Path], tokenizer: Any, rules: Rules) -> dict[str, Any]:
    samples: list[Encoded] = []
    names, prompts, prompts_of_row, too_long = [], [], [], []
    ends, has_chats = set(), False
    for row in chain.from_iterable(rows.read(path, rules.ignore) for path in paths):
        own = encode(row, tokenizer, rules.as_older_run)
        longest, hashes = next(own), prompt_hashes(row)
        if len(longest.tokens) > rules.max_length:
            too_long.append((len(longest.tokens), row.where))
            if rules.too_long != "cut":
                continue
        has_chats |= bool(row.messages)
        ends.update(longest.ends_of_answers())
        for sample in _cut([longest, *own][::-1], rules.max_length):
            samples.append(sample)
            names.append(row.where)
            prompts.append(hashes[sample.turn])
            prompts_of_row.append(list(hashes.values()))

    contents = [digest(each.tokens.tobytes() + each.is_answer.tobytes()) for each in samples]
    tokens = np.concatenate([np.zeros(0, np.int32), *(each.tokens for each in samples)])
    is_answer = np.concatenate([np.zeros(0, bool), *(each.is_answer for each in samples)])
    lengths = [len(each.tokens) for each in samples]
    return {
        "tokens": torch.from_numpy(tokens),
        "is_answer": torch.from_numpy(is_answer),
        "starts": torch.tensor([0, *lengths]).cumsum(0),
        "answer_starts": torch.tensor([each.answer_start for each in samples]),
        "hashes": torch.tensor(
            list(zip(contents, prompts, _openings(prompts_of_row), strict=True))
        ),
        "names": names,
        "too_long": too_long,
        "facts": {
            "has_chats": has_chats,
            "stop_tokens": sorted(ends & special_tokens(tokenizer)),
            "longest_row": max(lengths, default=0),
            "highest_token": int(tokens.max(initial=0)),
        },
    }


def _cut(samples: list[Encoded], length: int) -> Iterator[Encoded]:
    return filter(None, (each.cut(length) for each in samples))


def _openings(prompts_of_row: list[list[int]]) -> list[int]:
    """Each row's first prompt. A greeting with which many chats begin is passed over."""
    counts = Counter(prompt for prompts in prompts_of_row for prompt in prompts)
    many = max(len(prompts_of_row) // 10, 10)
    greetings = {prompt for prompt, count in counts.items() if count > many}
    greetings -= {prompts[-1] for prompts in prompts_of_row}
    return [next(p for p in prompts if p not in greetings) for prompts in prompts_of_row]


def _report_long_rows(too_long: list[tuple[int, str]], tokenizer: Any, rules: Rules) -> None:
    if not too_long:
        return
    longest_first = sorted(too_long, key=lambda each: -each[0])
    listed = first_few([f"{where}: {length:,} tokens" for length, where in longest_first], 3)
    problem = f"Rows with over {rules.max_length:,} tokens (data.max_length)"
    if rules.too_long:
        fate = "left out" if rules.too_long == "drop" else "cut, or left out if no answer is left"
        warn(f"{problem} are {fate}, in the scores too ({len(too_long):,}):{listed}")
        return
    needed, most = longest_first[0][0], tokenizer.model_max_length
    fix = f"data.max_length={needed}, or set " if needed <= most else ""
    limit = "" if fix else f"This model reads at most {most:,}. "
    raise Refused(
        f"{problem} do not fit ({len(too_long):,}):{listed}\n"
        f"{limit}Set {fix}data.too_long=drop or data.too_long=cut."
    )
