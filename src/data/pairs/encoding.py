"""A row as tokens, with a mark on those that belong to an answer."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from ...loading.probes import digest
from ...utils.errors import Refused
from .chats import Chat
from .rows import Row


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray
    is_answer: np.ndarray  # for each token
    turn: int = 0  # the place of its last answer in the chat

    @property
    def answer_start(self) -> int:
        """Of the last answer, which a validation lets the model write."""
        return int(np.flatnonzero(~self.is_answer).max(initial=0)) + 1

    def ends_of_answers(self) -> list[int]:
        return self.tokens[self.is_answer & ~np.append(self.is_answer[1:], False)].tolist()

    def cut(self, length: int) -> "Encoded | None":
        """It still ends in an answer. None, if nothing is left of any."""
        end = int(np.flatnonzero(self.is_answer[:length]).max(initial=-1)) + 1
        return Encoded(self.tokens[:end], self.is_answer[:end], self.turn) if end else None


def encode(row: Row, tokenizer: Any, as_older_run: bool = False) -> Iterator[Encoded]:
    """A chat may give several samples. The longest comes first."""
    if not row.messages:
        yield _pair(row, tokenizer, apart=as_older_run)
        return
    if not tokenizer.is_fast:
        raise Refused(
            f"{row.where} is a chat, and this tokenizer cannot say where its answers are. Write "
            "the rows as prompt and completion."
        )
    chat, last_turns = Chat(row, tokenizer), []
    for passage in chat.passages():
        options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
        found = tokenizer(passage.text, **options)
        starts, ends = np.array(found.offset_mapping).T.copy()
        is_answer = np.zeros(len(starts), bool)
        for start, end in passage.answers.values():
            is_answer[ends.searchsorted(start, "right") : starts.searchsorted(end)] = True
        tokens = found.input_ids
        # Some templates put nothing after an answer, and the model would never learn to stop.
        if tokens[-1] not in special_tokens(tokenizer) and not as_older_run:
            tokens, is_answer = [*tokens, tokenizer.eos_token_id], np.append(is_answer, True)
        last_turns.append(max(passage.answers))
        yield Encoded(np.array(tokens, np.int32), is_answer, last_turns[-1])
    if not as_older_run:
        chat.check_shows_all(last_turns)


@lru_cache(maxsize=1)
def special_tokens(tokenizer: Any) -> set[int]:
    return {*tokenizer.all_special_ids, *tokenizer.added_tokens_decoder}


def _pair(row: Row, tokenizer: Any, apart: bool) -> Encoded:
    """The tokens are those of the whole text. One that spans both parts belongs to the answer."""
    end = tokenizer.eos_token_id

    def tokens_of(text: str) -> list[int]:
        tokens = tokenizer(text, verbose=False).input_ids
        was_added = tokens[-1:] == [end] and not text.endswith(tokenizer.eos_token)
        return tokens[:-1] if was_added else tokens  # some tokenizers add it to every text

    prompt = tokens_of(row.prompt)
    if apart:  # as earlier releases did
        whole = prompt + tokenizer(row.completion, add_special_tokens=False).input_ids
    else:
        whole = tokens_of(row.prompt + row.completion)
    start = next((n for n, token in enumerate(prompt) if whole[n : n + 1] != [token]), len(prompt))
    if start == 0:  # the first token is never predicted
        whole, start = [end, *whole], 1
    tokens = np.array(whole + [end] * (whole[-1] != end), np.int32)
    return Encoded(tokens, np.arange(len(tokens)) >= start)


def prompt_hashes(row: Row) -> dict[int, int]:
    """By the place of each answer: a hash of all that comes before it, as the file has it."""
    if not row.messages:  # plain text has no prompt to share
        return {0: digest((row.prompt.strip() or row.completion).encode())}
    hashes, so_far = [], hashlib.sha256(ascii(row.tools).encode())
    for turn in row.messages:
        hashes.append(digest(so_far.digest()))
        so_far.update(ascii(sorted((turn | {"content": turn["content"].strip()}).items())).encode())
    return {place: hashes[place] for place in row.taught}
