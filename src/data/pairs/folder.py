"""Which files under `data.root` hold the rows of which split."""

from collections.abc import Collection
from pathlib import Path

from ...loading.split_names import SPLITS, files_by_split, matches, split_of
from ...loading.tables import SUFFIXES
from ...utils.errors import Refused

UNREADABLE = (".gz", ".zst", ".bz2", ".xz", ".zip", ".arrow", ".xlsx")


def files_in(root: Path, ignore: Collection[str], is_older: bool) -> dict[str, list[Path]]:
    if root.is_file():
        return {"train": [root]}
    if not any(map(_is_table, root.iterdir())) and (root / "data").is_dir():  # as on the hub
        root = root / "data"
    folders = [folder for folder in root.glob("[!.]*/") if split_of(folder.name)]
    near = [*root.iterdir(), *(path for folder in folders for path in folder.rglob("*"))]
    paths = list(filter(_is_table, near))
    if is_older:  # an earlier release knew only names such as train.jsonl
        names = SPLITS.keys() - {"eval", "evaluation"}
        paths = [path for path in paths if path.parent == root and path.stem.lower() in names]
    else:
        _refuse_passed_over(root, {*near, *root.glob("[!.]*/*")} - {*paths}, ignore)
    stems: dict[Path, Path] = {}
    found = files_by_split(root, paths, [*ignore, "*dataset_info*.json"])
    for path in (path for paths in found.values() for path in paths):
        if (twin := stems.setdefault(path.with_suffix(""), path)) != path:
            raise Refused(f"{root} has both {twin.name} and {path.name}. Keep one.")
    return found


def _is_table(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _refuse_passed_over(root: Path, others: Collection[Path], ignore: Collection[str]) -> None:
    """Data that is named for a split, but is packed, or lies in another folder."""
    for path in sorted(others):
        name = path.relative_to(root).as_posix()
        is_data = _is_table(path) or path.suffix.lower() in UNREADABLE
        if is_data and split_of(name) and not (path.name[0] == "." or matches(name, ignore)):
            raise Refused(
                f"{path} would not be read. Put it into {root} as a JSONL, CSV or Parquet file, or "
                f"add 'data.ignore=[{name}]'."
            )
