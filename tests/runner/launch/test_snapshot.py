import importlib
import sys
from pathlib import Path

from instep.runner.launch import snapshot


def test_a_module_that_only_a_later_trial_names_inside_a_list_is_copied(monkeypatch, tmp_path):
    Path("my_blur.py").write_text("class Blur: ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("my_blur")
    try:
        copies = snapshot.plan([{}, {"data": {"transforms": [{"_target_": "my_blur.Blur"}]}}])
    finally:
        del sys.modules["my_blur"]
    assert copies[Path("modules/my_blur.py")] == tmp_path / "my_blur.py"
