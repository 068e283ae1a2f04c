"""Finds the images in a folder, and their classes and splits, as people really arrange them."""

import os
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from ...loading import context
from ...loading.split_names import SPLITS, splits_of
from ...utils.errors import Refused, first_few
from ...utils.logging.console import warn

EXTENSIONS = (
    ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm",
)  # fmt: skip
LITTER = (".", "__MACOSX", "@eaDir")


@dataclass(frozen=True, slots=True)
class Entry:
    path: str  # from the root
    label: str | None
    split: str | None


def images_under(root: Path) -> dict[str, str]:
    """Sorted paths from `root`, without hidden files and the litter of archivers.

    Links can lead to one file by several paths. Each path maps to the one that counts.
    """
    keeps_twins = context.current().of_first_release
    found: dict[str, str] = {}
    first_path = {_identity(parent): "" for parent in (root, *root.resolve().parents)}
    folders, twins = deque([""]), []
    while folders:  # breadth first, so that the shortest path to a file is met first
        prefix = folders.popleft()
        for entry in _entries(root / prefix):
            path, is_folder = prefix + entry.name, _is_folder(entry)
            if entry.name.startswith(LITTER if is_folder else "."):
                continue
            if not (is_folder or entry.name.lower().endswith(EXTENSIONS)):
                _check_link(entry)
                continue
            first = path if keeps_twins else first_path.setdefault(_identity(entry), path)
            if first != path:
                twins.append(f"{path} is {first or 'a folder above it'}")
            if not is_folder:
                found[path] = first
            elif first == path:
                folders.append(f"{path}/")
    if twins:
        warn(f"Links lead to some files or folders twice. Each counts once:{first_few(twins, 3)}")
    if not found:
        raise Refused(f"{root} holds no images: no file in it ends in {', '.join(EXTENSIONS)}.")
    return dict(sorted(found.items()))


def _entries(folder: Path) -> list[os.DirEntry]:
    try:
        with os.scandir(folder) as entries:
            return sorted(entries, key=lambda entry: (entry.is_symlink(), entry.name))
    except NotADirectoryError:
        return []
    except OSError as error:
        warn(f"{folder} cannot be read ({error.strerror}), so its images are left out.")
        return []


def _is_folder(entry: os.DirEntry) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # a link that loops
        return False


def _identity(file: os.DirEntry | Path) -> object:
    try:
        status = file.stat()
    except OSError:
        return os.fspath(file)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(file)


def _check_link(entry: os.DirEntry) -> None:
    """A link to a folder on a disk that is not mounted would take a whole class away."""
    path = Path(entry.path)
    if entry.is_symlink() and not path.exists():
        problem = f"{path} is a link to {path.readlink()}, which does not exist."
        if path.suffix or context.current().of_first_release:
            warn(problem)
        else:
            raise Refused(f"{problem} Mend or delete it.")


def from_folders(root: Path) -> list[Entry]:
    """Reads ROOT/[SPLIT/]CLASS/.../FILE. Images in no class folder have no label."""
    paths = [path.split("/") for path, first in images_under(root).items() if path == first]
    splits = _splits_by_folder(root, paths)
    entries = []
    for parts in paths:
        split = splits.get(parts[0]) if len(parts) > 1 else None
        inner = parts[1:] if split else parts
        entries.append(Entry("/".join(parts), inner[0] if len(inner) > 1 else None, split))
    labelled = {entry.split for entry in entries if entry.label is not None}
    # An unlabelled image is a stray among labelled ones, and beside the splits' folders.
    no_place = labelled | {None} if splits else labelled
    strays = {entry for entry in entries if entry.label is None and entry.split in no_place}
    if strays:
        first = min(entry.path for entry in strays)
        warn(f"Left out {len(strays)} images that are in no class folder, such as {first}.")
    return [entry for entry in entries if entry not in strays]


def _splits_by_folder(root: Path, paths: list[list[str]]) -> dict[str, str | None]:
    """Empty, if the top folders are classes."""
    tops = {parts[0] for parts in paths if len(parts) > 1}
    named, splits = {top for top in tops if top.lower() in SPLITS}, splits_of(tops)
    # "train" is also a vehicle, and "test_tube" a thing: a class holds its images directly.
    with_folders = {parts[0] for parts in paths if len(parts) > 2}
    if all(splits.values()) and tops <= named | with_folders:
        return splits
    if named & with_folders and any(SPLITS[top.lower()] == "train" for top in named):
        raise Refused(
            f"{root} has {', '.join(sorted(named))} beside {', '.join(sorted(tops - named)[:5])}. "
            "Keep only train/, val/ and test/ there, or only class folders."
        )
    return {}
