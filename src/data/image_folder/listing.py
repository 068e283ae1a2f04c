"""Finds the images in a folder, and their classes and splits, as people really arrange them."""

import os
from dataclasses import dataclass
from pathlib import Path

from ...utils.errors import Refused
from ...utils.logging.console import warn

EXTENSIONS = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
)  # fmt: skip
LITTER = (".", "__MACOSX", "@eaDir")
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclass(frozen=True, slots=True)
class Entry:
    path: str  # from the root
    label: str | None
    split: str | None


def images_under(root: Path) -> list[str]:
    """Sorted paths from `root`, without hidden files and the litter of archivers."""
    found = []
    for folder, subfolders, names in os.walk(root, followlinks=True):
        subfolders[:] = [name for name in subfolders if not name.startswith(LITTER)]
        prefix = Path(folder).relative_to(root)
        found += [
            (prefix / name).as_posix()
            for name in names
            if name.lower().endswith(EXTENSIONS) and not name.startswith(".")
        ]
    if not found:
        raise Refused(f"{root} holds no images: no file in it ends in {', '.join(EXTENSIONS)}.")
    return sorted(found)


def from_folders(root: Path) -> list[Entry]:
    """Reads ROOT/[SPLIT/]CLASS/.../FILE. Images in no class folder have no label."""
    paths = [path.split("/") for path in images_under(root)]
    has_splits = _has_splits(root, paths)
    entries = []
    for parts in paths:
        split = SPLITS[parts[0].lower()] if has_splits and len(parts) > 1 else None
        inner = parts[1:] if split else parts
        entries.append(Entry("/".join(parts), inner[0] if len(inner) > 1 else None, split))
    labelled = {entry.split for entry in entries if entry.label is not None}
    # An unlabelled image is a stray among labelled ones, and beside the splits' folders.
    no_place = labelled | {None} if has_splits else labelled
    strays = {entry for entry in entries if entry.label is None and entry.split in no_place}
    if strays:
        first = min(entry.path for entry in strays)
        warn(f"Left out {len(strays)} images that are in no class folder, such as {first}.")
    return [entry for entry in entries if entry not in strays]


def _has_splits(root: Path, paths: list[list[str]]) -> bool:
    tops = {parts[0] for parts in paths if len(parts) > 1}
    named = {top for top in tops if top.lower() in SPLITS}
    if named == tops:
        return bool(tops)
    # "train" is also a vehicle: as a class, it holds its images directly.
    nested = any(len(parts) > 2 for parts in paths if parts[0] in named)
    if nested and any(SPLITS[top.lower()] == "train" for top in named):
        raise Refused(
            f"{root} has {', '.join(sorted(named))} beside {', '.join(sorted(tops - named)[:5])}. "
            "Keep only train/, val/ and test/ there, or only class folders."
        )
    return False
