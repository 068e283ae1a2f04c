"""TensorBoard event files in the run folder."""

import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from ...utils.logging.console import aligned
from ...utils.logging.logger import BuiltInLogger, Numbers, speed_as_metrics
from ...utils.logging.media import Histogram, Image, Media, Text
from ...utils.metric_names import is_test


class TensorBoard(BuiltInLogger):
    def __init__(self, run_dir: Path, first_step: int) -> None:
        # purge_step hides the points that a resumed run is about to log again.
        self.writer = SummaryWriter(str(run_dir / "tensorboard"), purge_step=first_step)

    def log_numbers(self, step: int, values: Numbers) -> None:
        for name, value in values.items():
            self.writer.add_scalar(name, value, step)

    def log_speed(self, step: int, values: Mapping[str, Any]) -> None:
        metrics = speed_as_metrics(values).items()
        self.log_numbers(step, {k: value for k, value in metrics if not isinstance(value, str)})

    def log_media(self, step: int, name: str, item: Media) -> None:
        if isinstance(item, Image):
            self.writer.add_image(name, item.as_rgb(), step, dataformats="HWC")
            return
        if isinstance(item, Histogram):
            self._log_histogram(step, name, item)
            return
        text = item.text if isinstance(item, Text) else aligned([item.columns, *item.rows])
        # TensorBoard renders Markdown, and an indented block stays as it is.
        self.writer.add_text(name, textwrap.indent(text, "    "), step)

    def _log_histogram(self, step: int, name: str, item: Histogram) -> None:
        # TensorBoard also wants the values' sum and sum of squares. The bins' centres stand in.
        edges, counts = np.array(item.edges), np.array(item.counts)
        centres = (edges[:-1] + edges[1:]) / 2
        moments = counts.sum(), counts @ centres, counts @ centres**2
        self.writer.add_histogram_raw(
            name, edges[0], edges[-1], *moments, item.edges[1:], item.counts, step
        )

    def flush(self) -> None:
        self.writer.flush()

    def close(self, summary: Mapping[str, Any]) -> None:
        for name, value in summary.get("metrics", {}).items():
            if is_test(name) and value is not None:
                self.writer.add_scalar(name, value, summary["step"])
        self.writer.close()
