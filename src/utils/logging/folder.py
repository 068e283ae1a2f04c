"""metrics.jsonl and media/ in the run folder."""

import re

import PIL.Image

from .. import files
from ..run_folder import RunFolder
from .logger import Numbers, Output
from .media import Image, Media, Text


class Folder(Output):
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder

    def numbers(self, step: int, values: Numbers) -> None:
        with self.folder.metrics.open("a", encoding="utf-8") as file:
            file.write(files.to_json({"step": step, **values}))

    def media(self, step: int, name: str, item: Media) -> None:
        stem = self.folder.path / "media" / re.sub(r"[^\w@-]", "_", f"{name}_{step:08d}")
        stem.parent.mkdir(exist_ok=True)
        if isinstance(item, Image):
            PIL.Image.fromarray(item.as_rgb()).save(stem.with_suffix(".png"))
        elif isinstance(item, Text):
            files.write_text(stem.with_suffix(".txt"), item.text)
        else:
            files.write_csv(stem.with_suffix(".csv"), item.columns, item.rows)

    def flush(self) -> None:
        files.flush(self.folder.metrics)
