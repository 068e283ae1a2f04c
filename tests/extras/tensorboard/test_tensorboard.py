"""logger=tensorboard."""

from pathlib import Path

import pytest

from tests.helpers import fit_tiny
from tests.utils.test_logging import SPREAD


@pytest.mark.slow
def test_numbers_and_media_reach_tensorboard_and_the_run_folder():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = fit_tiny("run", "logger=tensorboard", "task._target_=tests.utils.test_logging.Showing")
    events = EventAccumulator("run/tensorboard").Reload()
    logged = {event.step: event.value for event in events.Scalars("train/loss")}
    assert logged == pytest.approx({line["step"]: line["train/loss"] for line in run.history})
    assert events.Images("val/picture")[0].width == 6
    assert {"val/words/text_summary", "val/table/text_summary"} <= set(events.Tags()["tensors"])
    spread = events.Histograms("val/spread")[0].histogram_value
    assert (spread.min, spread.max, spread.bucket) == (0, 64, SPREAD)
    bins = Path("run/media/val_spread_00000010.csv").read_text().splitlines()
    assert bins[:3] == ["from,to,count", "0.0,1.0,1", "1.0,2.0,2"] and len(bins) == 65
    assert Path("run/media/val_words_00000010.txt").read_text() == "<b>*plain*</b>"
    assert Path("run/media/val_table_00000010.csv").read_text() == "name,count\n'=1+1,-2\n"
