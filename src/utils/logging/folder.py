"""metrics.jsonl, speed.jsonl and media/ in the run folder."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import PIL.Image

from .. import files
from ..run_folder import RunFolder
from .logger import BuiltInLogger, Numbers
from .media import Histogram, Image, Media, Text


class Folder(BuiltInLogger):
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def log_numbers(self, step: int, values: Numbers) -> None:
        with self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(files.to_json({"step": step, **values}))

    def log_speed(self, step: int, values: Mapping[str, Any]) -> None:
        with suppress(OSError), self.folder.speed.open("a", encoding="utf-8") as file:
            file.write(files.to_json({"step": step, **values}))

    def log_media(self, step: int, name: str, item: Media) -> None:
        stem = self.folder.path / "media" / re.sub(r"[^\w@-]", "_", f"{name}_{step:08d}")
        stem.parent.mkdir(exist_ok=True)
        if isinstance(item, Image):
            PIL.Image.fromarray(item.as_rgb()).save(stem.with_suffix(".png"))
        elif isinstance(item, Text):
            files.write_text(stem.with_suffix(".txt"), item.text)
        elif isinstance(item, Histogram):
            bins = zip(item.edges[:-1], item.edges[1:], item.counts, strict=True)
            files.write_csv(stem.with_suffix(".csv"), ["from", "to", "count"], bins)
        else:
            files.write_csv(stem.with_suffix(".csv"), item.columns, item.rows)

    def flush(self) -> None:
        files.flush(self.folder.metrics)
