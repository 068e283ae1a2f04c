"""The columns that a row may have."""

from collections.abc import Iterable

from ...utils.errors import Refused

# The last column of each holds the answer.
LAYOUTS = (
    ("messages",),
    ("conversations",),  # ShareGPT
    ("conversation",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),  # Alpaca
    ("instruction", "response"),  # Dolly
)
AFTER_THE_PROMPT = ("input", "context")
# These say something about a row, and are not for the model to read.
ABOUT_A_ROW = (
    "",
    "id",
    "*_id",
    "idx",
    "uuid",
    "index",
    "__index*",
    "unnamed*",
    "source",
    "category",
)


def plain(name: str) -> str:
    return name.strip().lower()


def layouts_of(names: Iterable[str]) -> list[tuple[str, ...]]:
    found = set(names)
    return [layout for layout in LAYOUTS if found.issuperset(layout)]


def check_no_twins(where: str, names: Iterable[str]) -> None:
    found = list(map(plain, names))
    if twins := [name for name in found if name not in ABOUT_A_ROW and found.count(name) > 1]:
        raise Refused(f"{where} has two columns named {twins[0]}. Rename one.")


def is_header(where: str, names: list[str]) -> bool:
    if found := layouts_of(map(plain, names)):
        check_no_twins(where, names)
    return bool(found)


def missing_columns(where: str, names: Iterable[str]) -> Refused:
    return Refused(
        f"{where} has the columns {', '.join(names) or '(none)'}. It needs prompt and completion, "
        "instruction and output, or messages. Rename its columns."
    )
