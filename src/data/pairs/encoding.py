"""A row as tokens, with a mark on those that belong to an answer."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ...utils.errors import Refused, first_line
from .rows import Row

# For a tokenizer that has no chat template. The exported tokenizer gets it too.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)


@dataclass(frozen=True)
class Encoded:
    tokens: np.ndarray
    is_answer: np.ndarray  # for each token
    answer_start: int  # of the last answer, which a validation lets the model write


def encode(row: Row, tokenizer: Any) -> Encoded:
    return _pair(row, tokenizer) if row.messages is None else _chat(row, tokenizer)


def _pair(row: Row, tokenizer: Any) -> Encoded:
    """The prompt is cut into tokens on its own, as it will be when the model is used."""
    end = tokenizer.eos_token_id
    prompt = tokenizer(row.prompt, verbose=False).input_ids
    if prompt[-1:] == [end] and not row.prompt.endswith(tokenizer.eos_token):
        prompt.pop()  # some tokenizers add it to every text
    prompt = prompt or [end]  # the first token is never predicted
    answer = tokenizer(row.completion, add_special_tokens=False, verbose=False).input_ids
    tokens = np.array(prompt + answer + [end] * (answer[-1:] != [end]), np.int32)
    return Encoded(tokens, np.arange(len(tokens)) >= len(prompt), len(prompt))


def _chat(row: Row, tokenizer: Any) -> Encoded:
    """An answer is what a turn adds to the text, after the words that ask for it."""
    messages: Any = row.messages

    def text(turns: int, asks: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages[:turns], tokenize=False, add_generation_prompt=asks
            )
        except Exception as error:
            cause = first_line(error)
            raise Refused(f"{row.where} does not fit the model's chat template: {cause}") from None

    whole = text(len(messages)).rstrip()
    found = tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    starts, ends = np.array(found.offset_mapping).T
    is_answer = own = np.zeros(len(starts), bool)
    for turn in (n for n, message in enumerate(messages) if n and message["role"] == "assistant"):
        before, after = text(turn, asks=True), text(turn + 1).rstrip()
        if not (whole.startswith(after) and after.startswith(before)):
            raise Refused(
                f"{row.where}: the model's chat template rewrites earlier turns, so the answers "
                "cannot be found. Write these rows as prompt and completion."
            )
        own = (ends > len(before)) & (starts < len(after))
        is_answer = is_answer | own
    return Encoded(np.array(found.input_ids, np.int32), is_answer, int(own.argmax()))
