"""Writes the tables of keys in docs/config.md and the extras' pages. Run it after you add a key.

Defaults and meanings come from the YAML files. The rules on resume come from the schema.
"""

import re
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]
if "instep" not in sys.modules:
    runpy.run_path(str(ROOT / "src" / "bootstrap.py"))["adopt"]()

from instep.runner.config import schema
from instep.utils.rules import OnResume

PAGE = ROOT / "docs" / "config.md"
HEADER = "| Key | Default | Meaning | A change on resume |\n|---|---|---|---|\n"
# In conf/. The first file that has a key gives its row.
FILES = ("train", "trainer/default", "early_stop/loss", "optimizer/*", "logger/wandb", "launcher/*")


def entries(file: Path) -> Iterator[tuple[str, str, str]]:
    """Each key in a YAML file, with its value as it is written there, and its line's comment."""
    text = file.read_text("utf-8")

    def walk(node: yaml.Node, prefix: str) -> Iterator[tuple[str, str, str]]:
        for name, value in node.value:
            if isinstance(value, yaml.MappingNode) and value.value:
                yield from walk(value, f"{prefix}{name.value}.")
            else:
                start, end = value.start_mark.index, value.end_mark.index
                comment = text[end:].partition("\n")[0].strip(" #")
                yield prefix + name.value, text[start:end], comment

    group = "" if file.parent.name == "conf" else file.parent.name
    return walk(yaml.compose(text), f"{group}." if group else "")


def table(files: list[Path]) -> str:
    keys, rows = schema.KEYS | schema.EVAL_KEYS, {}
    for file in files:
        for key, default, meaning in entries(file):
            if key in keys and key not in rows:
                rule = schema.on_resume(key)
                on_resume = "" if rule is OnResume.APPLIED else rule.value
                rows[key] = f"| `{key}` | `{default}` | {meaning} | {on_resume} |\n"
    return HEADER + "".join(rows.values())


def tables() -> dict[Path, str]:
    """By page."""
    of_core = [file for name in (*FILES, "eval") for file in sorted(ROOT.glob(f"conf/{name}.yaml"))]
    of_extras = ROOT.glob("src/extras/*/conf/keys.yaml")
    return {PAGE: table(of_core)} | {f.parents[1] / "README.md": table([f]) for f in of_extras}


if __name__ == "__main__":
    for page, new in tables().items():
        before, _, rest = page.read_text("utf-8").partition(HEADER)
        page.write_text(before + new + re.sub(r"\A(\|.*\n)*", "", rest), "utf-8")
