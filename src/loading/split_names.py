"""The one rule for the names of splits, in files, folders and tables.

A name belongs to a split if exactly one of its words names one: train_2, eval, web-val-00003.
"""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path

from ..utils.errors import Refused, first_few

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_of(name: str) -> str | None:
    return _only_split_in(_words(name))


def splits_of(names: Collection[str]) -> dict[str, str | None]:
    """The words with which all names begin may be a title, as in my_train_set_val_0."""
    columns = zip(*map(_words, names), strict=False)
    title = len(list(takewhile(lambda words: len(set(words)) == 1, columns)))
    after_title = {name: _only_split_in(_words(name)[title:]) for name in names}
    return after_title if all(after_title.values()) else {name: split_of(name) for name in names}


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+", name.lower())


def _only_split_in(words: list[str]) -> str | None:
    found = {SPLITS[word] for word in words if word in SPLITS}
    return found.pop() if len(found) == 1 else None


def files_by_split(
    root: Path, paths: Iterable[Path], ignore: Collection[str] = ()
) -> dict[str, list[Path]]:
    """Each of these files in `root` is used, ignored as the user has asked, or refused."""
    named = {path.relative_to(root).as_posix(): path for path in sorted(paths)}
    names = [name for name in named if "/." not in f"/{name}" and not matches(name, ignore)]
    splits = splits_of(names)
    if unclear := [name for name in names if splits[name] is None]:
        raise Refused(
            f"These files in {root} are not named for one split:{first_few(unclear)}\nPut one of "
            f"the words train, val and test in each name, or add 'data.ignore=[{unclear[0]}]'."
        )
    found = {s: [named[n] for n in names if splits[n] == s] for s in ("train", "val", "test")}
    return {split: files for split, files in found.items() if files}


def matches(name: str, patterns: Collection[str]) -> bool:
    return any(fnmatchcase(name.strip().lower(), pattern.lower()) for pattern in patterns)
