import importlib
import sys
from pathlib import Path

from instep.runner.jobs.code_archive import own_modules
from instep.runner.jobs.request import Request
from instep.runner.launch import snapshot


def test_a_module_that_only_a_later_run_names_inside_a_list_is_copied(monkeypatch, tmp_path):
    Path("my_blur.py").write_text("class Blur: ...\n")
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("my_blur")
    try:
        configs = [{}, {"data": {"transforms": [{"_target_": "my_blur.Blur"}]}}]
        copies = snapshot.plan([Request("train", c, "", modules=own_modules(c)) for c in configs])
    finally:
        del sys.modules["my_blur"]
    assert copies[Path("modules/my_blur.py")] == tmp_path / "my_blur.py"
