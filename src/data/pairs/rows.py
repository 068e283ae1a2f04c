"""A row of any layout as a pair or a chat. Every part of it is used, or refused by name."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...loading import tables
from ...loading.split_names import matches
from ...utils.errors import Refused
from . import layouts
from .layouts import ABOUT_A_ROW, AFTER_THE_PROMPT, plain

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
OF_SHAREGPT = {"from": "role", "value": "content"}

Turn = dict[str, Any]


@dataclass(frozen=True)
class Row:
    """A prompt with its completion, or else a chat."""

    where: str
    prompt: str = ""
    completion: str = ""
    messages: list[Turn] = field(default_factory=list)
    tools: list[Any] | None = None
    taught: list[int] = field(default_factory=list)  # the places of the answers that count


def read(path: Path, ignore: Collection[str] = ()) -> Iterator[Row]:
    """`ignore` names the columns to leave out, and the keys of a turn, as in messages.name."""
    # If one pair has these, all become chats. Or the model would learn two forms of a prompt.
    of_chats = {name for name in ("system", "tools") if not matches(name, ignore)}
    columns = (
        set(map(plain, cells))
        for _, cells in tables.read(path, partial(layouts.is_header, path.name))
    )
    has_them = bool(of_chats) and any(of_chats & each for each in columns)
    for where, given in tables.read(path, partial(layouts.is_header, path.name)):
        cells = {name: value for name, value in given.items() if plain(name) not in ignore}
        try:
            row = _row(where, cells, ignore, as_chat=has_them)
            if re.search("[\ud800-\udfff]", json.dumps(vars(row), ensure_ascii=False, default=str)):
                raise Refused(f"{where} holds half of an emoji. Mend it, or delete the row.")
        except RecursionError:
            raise tables.too_deep(where) from None
        yield row


def _row(where: str, cells: dict[str, Any], ignore: Collection[str], as_chat: bool) -> Row:
    layouts.check_no_twins(where, cells)
    values = {plain(name): value for name, value in cells.items()}
    fitting = layouts.layouts_of(values)
    if not fitting:
        raise layouts.missing_columns(where, cells)
    layout = next((each for each in fitting if not _is_empty(values[each[-1]])), fitting[-1])
    # Each column is taken out of `others` when it is used.
    others = {k: v for k, v in values.items() if k not in layout and not matches(k, ignore)}
    first, last = values[layout[0]], values[layout[-1]]

    if len(layout) == 1:
        row = _chat(where, _list(where, layout[0], first), others, ignore)
    elif isinstance(first, list) and isinstance(last, list):  # only the completion's turns count
        asked = [turn | {"weight": 0} if isinstance(turn, dict) else turn for turn in first]
        row = _chat(where, asked + last, others, ignore)
    else:
        prompt, answer = _text(where, layout[0], first), _text(where, layout[1], last)
        if not answer.strip():
            raise Refused(f"{where} has an empty {layout[1]}. Fill it in, or delete the row.")
        for name in AFTER_THE_PROMPT:
            if not _is_empty(more := others.pop(name, None)):
                prompt += f"\n\n{_text(where, name, more)}"
        if layout[0] == "prompt" and not as_chat:
            row = Row(where, prompt, answer)
        else:
            turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
            row = _chat(where, turns, others, ignore)
    _refuse_unused(row, others)
    return row


def _refuse_unused(row: Row, others: dict[str, Any]) -> None:
    texts = [turn["content"] for turn in row.messages] or [row.prompt, row.completion]
    for name, value in others.items():
        if _is_empty(value) or matches(name, ABOUT_A_ROW):
            continue
        # Some files repeat a turn in another column, or the whole row as `text`.
        parts = (part.strip() for text in texts for part in text.split("\n\n"))
        is_whole_row = name == "text" and all(part in str(value) for part in parts)
        if not (value in texts or is_whole_row):
            raise Refused(
                f"{row.where} has the column {name}, which the model would never see. Put it into "
                f"the prompt, or leave it out with 'data.ignore=[{name}]'."
            )


def _chat(where: str, given: list[Any], others: dict[str, Any], ignore: Collection[str]) -> Row:
    try:
        turns = [_turn(where, turn, ignore) for turn in given]
    except (ValueError, TypeError, KeyError, AttributeError):
        form = '[{"role": "user", "content": "..."}, ...]'
        raise Refused(f"{where}: messages must be a list such as {form}.") from None
    has_system_turn = any(turn["role"] == "system" for turn in turns)
    if not has_system_turn and not _is_empty(system := others.pop("system", None)):
        turns.insert(0, {"role": "system", "content": _text(where, "system", system)})
    tools = others.pop("tools", None)
    tools = None if _is_empty(tools) else _list(where, "tools", tools) or None

    weights = [turn.pop("weight", 1) for turn in turns]
    if any(weight not in (0, 1) for weight in weights):
        raise Refused(f"{where}: the weight of a turn must be 0 or 1.")
    taught = [n for n, turn in enumerate(turns) if n and weights[n] and turn["role"] == "assistant"]
    if not taught:
        raise Refused(f"{where} has no answer by the assistant. Add one, or delete the row.")
    if not all(turns[n]["content"].strip() or "tool_calls" in turns[n] for n in taught):
        raise Refused(f'{where} has an empty answer. Fill it in, or give that turn "weight": 0.')
    # Nothing is learnt from what follows the last answer.
    return Row(where, messages=turns[: taught[-1] + 1], tools=tools, taught=taught)


def _turn(where: str, given: dict[str, Any], ignore: Collection[str]) -> Turn:
    turn = {OF_SHAREGPT.get(plain(key), plain(key)): value for key, value in given.items()}
    role, content = plain(turn.pop("role")), turn.pop("content", None)
    if role not in ROLES:
        raise Refused(f"{where} has the role {role!r}. Write system, user, assistant or tool.")
    turn = {k: v for k, v in turn.items() if not (_is_empty(v) or f"messages.{k}" in ignore)}
    if role == "function_call":  # as ShareGPT has it
        turn["function_call"], content = json.loads(content), None
    if calls := turn.pop("function_call", None):
        turn["tool_calls"] = calls if isinstance(calls, list) else [calls]
    if ROLES[role] == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False)
    if "tool_calls" in turn:
        calls = _list(where, "tool_calls", turn["tool_calls"])
        turn["tool_calls"] = [_tool_call(where, call) for call in calls]
    return turn | {"role": ROLES[role], "content": _content(where, content)}


def _content(where: str, content: Any) -> str:
    if not isinstance(content, list):
        return "" if content is None else _text(where, "content", content)
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    if other := {part.get("type", "text") for part in parts} - {"text"}:
        raise Refused(f"{where} has a part of the type {other.pop()}. Only text can be trained on.")
    return "".join(_text(where, "content", part["text"]) for part in parts)


def _tool_call(where: str, call: dict[str, Any]) -> dict[str, Any]:
    """In the form that chat templates take. OpenAI's files have the arguments as JSON text."""
    call = call if "function" in call else {"type": "function", "function": call}
    function = dict(call["function"])
    arguments = function.pop("arguments", None) or function.pop("parameters", None) or {}
    if unknown := function.keys() - {"name", "id", "type", "parameters"}:
        raise Refused(
            f"{where}: a tool call has {min(unknown)}. Give it only a name and arguments."
        )
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise Refused(f"{where}: the arguments of a tool call are no JSON. Mend them.") from None
    return call | {"function": function | {"arguments": arguments}}


def _is_empty(value: Any) -> bool:
    is_nan = value != value  # as pandas writes an empty cell
    return (
        value is None or is_nan or value in ([], {}) or (type(value) is str and not value.strip())
    )


def _text(where: str, column: str, value: Any) -> str:
    if isinstance(value, bool | int | float) and value == value:  # an answer may be a number
        return json.dumps(value)
    if not isinstance(value, str):
        raise Refused(f"{where}: {column} must be text, not {json.dumps(value, default=str)[:60]}.")
    return value


def _list(where: str, column: str, value: Any) -> list[Any]:
    try:
        items = json.loads(value) if isinstance(value, str) else value  # as in a CSV file
    except ValueError:
        items = None
    if not isinstance(items, list):
        raise Refused(f"{where}: {column} must be a list, in JSON.")
    return items
