"""The installed packages, as lines that pip can install again."""

import json
import re
from functools import cache
from importlib import metadata

from ...utils.project import PACKAGE
from ...utils.secrets import redact


@cache
def requirements() -> list[str]:
    """Without this project, whose code the run keeps itself."""
    lines: dict[str, str] = {}
    for package in metadata.distributions():  # of two with one name, Python imports the first
        head = (package.read_text("METADATA") or package.read_text("PKG-INFO") or "")[:2000]
        found = dict(reversed(re.findall(r"(?m)^(Name|Version): (.+)$", head)))
        if len(found) == 2:  # quicker than `package.metadata`, which parses its whole README
            name = found["Name"].lower().replace("_", "-")
            lines.setdefault(name, _line(name, found["Version"], package))
    lines.pop(PACKAGE.replace("_", "-"), None)
    return [lines[name] for name in sorted(lines)]


def _line(name: str, version: str, package: metadata.Distribution) -> str:
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    if vcs := origin.get("vcs_info"):
        folder = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return redact(f"{name} @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}{folder}")
    if origin.get("dir_info", {}).get("editable"):
        return f"{name} @ {origin['url']}"
    return f"{name}=={version}"
