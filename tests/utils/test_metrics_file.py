import json
from itertools import pairwise
from pathlib import Path

import pytest

from instep.utils import metrics_file
from instep.utils.run_folder import RunFolder


def write(lines):
    Path("metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return Path("metrics.jsonl")


@pytest.mark.parametrize("count", [0, 100, 101, 4321])
def test_a_long_file_is_thinned_evenly_and_rare_metrics_stay_whole(count):
    lines = [{"step": step, "train/loss": 1e-3 / step} for step in range(1, count + 1)]
    for line in lines[332::333]:
        line["val/loss"] = -line["step"]
    path = write(lines)
    kept = metrics_file.thinned(path, 100)
    assert [line for line in kept if "val/loss" in line] == lines[332::333]
    assert kept == lines if count <= 100 else 50 < len(kept) <= 101 + count // 333
    assert kept[:1] + kept[-1:] == lines[:1] + lines[-1:]
    assert all(0 < b["step"] - a["step"] <= 1 + count / 50 for a, b in pairwise(kept))
    assert metrics_file.last_step(path) == count


def test_broken_lines_are_passed_over_and_a_resume_sets_them_aside():
    good = ['{"step": 1, "a": 1}\n', '{"a":2,"step":2}\r\n', '{"step": 4, "a": null}\n']
    broken = ['{"step": 3, "a{"step": 3, "a": 1}\n', '{"step": 3, "a\0\0": 1}\n', "[]\n"]
    later = ['{"step": 5, "a": 1}\n', '{"step": 6, "a']
    folder = RunFolder(".")
    folder.metrics.write_bytes("".join([*good[:2], *broken, good[2], *later]).encode())
    assert [line["step"] for line in folder.history()] == [1, 2, 4, 5]
    assert folder.last_step() == 5 and metrics_file.at_step(folder.metrics, 2)["a"] == 2
    folder.rewind(4)
    assert folder.metrics.read_bytes().decode() == "".join(good)
    assert folder.cut_metrics.read_text() == "".join(broken + later) + "\n"
