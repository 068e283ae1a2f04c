"""Finds the answers of a chat in the text that the model's own template makes of it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import pairwise
from typing import Any

from ...utils.errors import Refused, first_line
from .rows import Row, Turn

# For a tokenizer that has no chat template. The exported tokenizer gets it too.
PLAIN_TEMPLATE = (
    "{{ bos_token if bos_token and bos_token != eos_token else '' }}"
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt else '' }}"
)
# Some templates write today's date, and the tokens would then differ from day to day.
FIXED_DAY = datetime(2024, 7, 26)
BOOKKEEPING = ("role", "id", "tool_call_id")  # of a turn: a template need not show these

Span = tuple[int, int]  # of characters


@dataclass(frozen=True)
class Passage:
    """A chat up to one of its answers, as text."""

    text: str
    answers: dict[int, Span]  # by the turn's place in the chat


class Chat:
    def __init__(self, row: Row, tokenizer: Any) -> None:
        self.row, self.tokenizer = row, tokenizer

    def text(self, turns: list[Turn], asks: bool = False, tools: Any = None) -> str:
        """With `asks`, it ends with the words that ask for an answer."""
        try:
            return self.tokenizer.apply_chat_template(
                turns,
                tools=tools or self.row.tools,
                tokenize=False,
                add_generation_prompt=asks,
                chat_template=_undated(self.tokenizer.get_chat_template(tools=self.row.tools)),
            )
        except Exception as error:
            problem = f"does not fit the model's chat template: {first_line(error)}"
            raise Refused(f"{self.row.where} {problem}") from None

    def passages(self) -> Iterator[Passage]:
        """Usually one. The longest comes first."""
        whole = None
        with suppress(Refused):  # a template may object to an excerpt
            whole = self._from_excerpts()
        yield from [whole] if whole else self._from_each_beginning()

    def _from_excerpts(self) -> Passage | None:
        """An answer is what its turn adds to the text, after the words that ask for it.

        Each turn is put after the chat's opening and the answer before it, so the time is linear.
        None, if these pieces do not add up to the whole text.
        """
        messages = self.row.messages
        places = [n for n, turn in enumerate(messages) if n and turn["role"] == "assistant"]
        opening, pieces, length, spans = messages[: places[0]], [], 0, {}
        for previous, place in pairwise([0, *places]):
            excerpt = opening + messages[previous or place : place + 1]
            known = self.text(excerpt[: len(opening) + 1]) if previous else ""
            before, after = self.text(excerpt[:-1], asks=True), self.text(excerpt)
            if not (before.startswith(known) and after.startswith(before)):
                return None
            shift = length - len(known)
            spans[place] = shift + len(before), shift + len(after.rstrip())
            pieces.append(after[len(known) :])
            length += len(pieces[-1])
        whole = "".join(pieces)
        if len(places) > 1 and whole != self.text(messages):
            return None
        return Passage(whole.rstrip(), {place: spans[place] for place in self.row.taught})

    def _from_each_beginning(self) -> Iterator[Passage]:
        """For a template that rewrites earlier turns, as Qwen3's drops their reasoning.

        Each answer is learnt after the very text that the model will get when it is in use.
        """
        passage = None
        for place in reversed(self.row.taught):
            before = self.text(self.row.messages[:place], asks=True)
            after = self.text(self.row.messages[: place + 1]).rstrip()
            if not after.startswith(before):
                raise Refused(
                    f"{self.row.where}: the model's chat template asks for an answer with other "
                    "words than it puts before one. Write these rows as prompt and completion."
                )
            if passage and not passage.text.startswith(after):
                yield passage
                passage = None
            passage = passage or Passage(after, {})
            passage.answers[place] = len(before), len(after)
        yield from filter(None, [passage])

    def check_shows_all(self, last_turns: list[int]) -> None:
        """Puts a mark into each part, and looks for it in the passages that end at these turns."""
        marks, taught = _Marks(), set(self.row.taught)
        turns = [marks.in_turn(turn, n in taught) for n, turn in enumerate(self.row.messages)]
        tools = marks.in_names(self.row.tools, "the column tools")
        text = "".join(self.text(turns[: last + 1], tools=tools) for last in last_turns)
        if lost := marks.missing_from(text):
            raise Refused(
                f"{self.row.where}: the model's chat template leaves out {lost[0]}. Choose a model "
                "whose template shows that, or take it out, as data.ignore=[messages.KEY] does."
            )


@cache
def _undated(template: str) -> str:
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: repr(FIXED_DAY.strftime(found[2])), template)


class _Marks:
    def __init__(self) -> None:
        self.parts: list[str] = []  # by the mark's number: what it was put into

    def new(self, part: str) -> str:
        self.parts.append(part)
        return f"Mark{len(self.parts) - 1}Mark"

    def missing_from(self, text: str) -> list[str]:
        found = set(map(int, re.findall(r"Mark(\d+)Mark", text)))
        return [part for number, part in enumerate(self.parts) if number not in found]

    def in_turn(self, turn: Turn, is_taught: bool) -> Turn:
        marked, role = dict(turn), turn["role"]
        for key, value in turn.items():
            part = f"the {key} of a turn by the {role}"
            # A template may drop the reasoning of an answer that is only there to be read.
            is_old_reasoning = not is_taught and key.startswith(("reasoning", "thinking"))
            if key in BOOKKEEPING or (role, key) == ("tool", "name") or is_old_reasoning:
                continue
            if key == "tool_calls":
                marked[key] = self.in_names(value, part)
            elif not isinstance(value, str):
                self.new(part)  # it cannot take a mark, so it counts as left out
            elif value.strip():
                if is_taught and "</think>" in value:
                    value = value.replace("</think>", f"{self.new('the reasoning')}</think>", 1)
                marked[key] = value + self.new(part)
        return marked

    def in_names(self, value: Any, part: str) -> Any:
        """Of tools or their calls: each name gets a mark, and so do the arguments."""
        if isinstance(value, list):
            return [self.in_names(item, part) for item in value]
        if not isinstance(value, dict):
            return value
        if "function" in value:
            return value | {"function": self.in_names(value["function"], part)}
        marked = value | {"name": f"{value.get('name')}{self.new(part)}"}
        if isinstance(value.get("arguments"), dict) and value["arguments"]:
            marked["arguments"] = value["arguments"] | {
                "marked": self.new(f"the arguments in {part}")
            }
        return marked
