"""TensorBoard event files in the run folder."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .console import aligned
from .logger import Numbers, Output
from .media import Image, Media, Text


class TensorBoard(Output):
    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides the points that a resumed run is about to log again.
        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step)

    def numbers(self, step: int, values: Numbers) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def media(self, step: int, name: str, item: Media) -> None:
        if isinstance(item, Image):
            self.writer.add_image(name, item.as_rgb(), step, dataformats="HWC")
            return
        text = item.text if isinstance(item, Text) else aligned([item.columns, *item.rows])
        # TensorBoard renders Markdown, and an indented block stays as it is.
        self.writer.add_text(name, textwrap.indent(text, "    "), step)

    def flush(self) -> None:
        self.writer.flush()

    def close(self, summary: Mapping[str, Any]) -> None:
        for name, value in summary.get("metrics", {}).items():
            if name.startswith("test/") and value is not None:
                self.writer.add_scalar(name, value, summary["step"])
        self.writer.close()
