"""Checks one value against a type annotation, and says in plain words what the type allows."""

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

from ...utils.errors import Refused
from . import shown

_PLAIN = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    type(None): "null",
}


class Rule:
    def __init__(self, annotation: Any) -> None:
        self.wanted, self.adapter = describe(annotation), TypeAdapter(annotation)

    def check(self, key: str, value: Any) -> None:
        try:
            # Strict, so that "3" is no number. Other types, such as tuples, have to be converted.
            self.adapter.validate_python(value, strict=self.wanted is not None)
        except ValidationError as error:
            given = repr(value) if isinstance(value, str) else shown(value)
            if self.wanted is None:
                raise Refused(f"{key} cannot be {given}. {error.errors()[0]['msg']}.") from None
            raise Refused(f"{key} must be {self.wanted}, not {given}.") from None


def describe(annotation: Any, *, choices: bool = True) -> str | None:
    """None for a type that is no plain YAML value, and without `choices` for a bare `Literal`."""
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        field = FieldInfo.from_annotation(annotation)
        inner = describe(members[0], choices=choices or bool(field.description))
        return inner and (field.description or inner + _range(field))
    if origin is Literal and choices:
        return " or ".join(map(shown, members))
    if origin is list and members:
        item = describe(members[0], choices=choices)
        return item and f"a list, each item {item}"
    if origin in (Union, types.UnionType):
        parts = [describe(member, choices=choices) for member in members]
        return " or ".join(map(str, parts)) if all(parts) else None
    return _PLAIN.get(annotation) if isinstance(annotation, type) else None


def _range(field: FieldInfo) -> str:
    words = {"ge": "from", "gt": "above", "le": "to", "lt": "to below"}
    limits = {k: getattr(note, k) for k in words for note in field.metadata if hasattr(note, k)}
    if field.annotation is int and "gt" in limits:  # pydantic's PositiveInt
        limits = {"ge": limits.pop("gt") + 1} | limits
    if not limits.keys() & {"ge", "gt"}:
        words |= {"le": "up to", "lt": "below"}
    text = "".join(f" {words[kind]} {limit}" for kind, limit in limits.items())
    return f"{text} up" if list(limits) == ["ge"] else text
