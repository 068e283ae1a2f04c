"""Which files a new project gets, and which lines in them: for new_project.py.

A line of the manual or of a config that is about an extra or an example names it: by its folder,
as in `extras/fsdp`, by one of its files, or by one of its options, as in `data=text`. Such a line
goes when that part goes. In the manual, so does its paragraph, or the section that it heads.
"""

import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PARTS = (
    *("src", "conf", "slurm", "scripts", "tests", "docs", "notebooks", ".ci", ".github"),
    *(".gitignore", ".pre-commit-config.yaml", "environment.yml", "pyproject.toml"),
    *("Makefile", "requirements.lock", "LICENSE", "AGENTS.md"),
)
NO_SOURCE = (
    "*__pycache__*",
    "*.ipynb_checkpoints*",
    "*.egg-info*",
    "*/runs/*",
    "conf/local/*.yaml",
)
OF_THE_TEMPLATE = (
    *("scripts/new_project.py", "scripts/leaving_out.py", "*/test_new_project.py"),
    *("docs/forking.md", "docs/run.png", "tests/project/test_extras.py"),
    *("tests/released/test_interface.py", "tests/released/*.yaml"),  # a fork has its own keys
    *("scripts/benchmark*", "tests/scripts/test_benchmark.py", "docs/performance.md"),
)
EXAMPLES = {
    "retrieval": ("*/retrieval.*", "*/embedding_scores.py", "*/test_retrieval.py"),
    "gan": ("*/gan.*", "*/test_gan.py", "tests/stored/format_1_two_phases/*"),
    "shakespeare": ("*/shakespeare*.yaml", "*language_model.*", "*/gpt.*", "*/data/text.*"),
    "sft": ("*/sft.*", "*/test_sft*", "*/data/pairs*", "*/test_pairs.py"),
    "pretrain": ("*pretrain.*", "*/data/tokens*", "*/make_tokens.py"),
}
_LISTED = re.findall(r"extras/(\w+)/README", (ROOT / "src/extras/README.md").read_text("utf-8"))
_PRESENT = {path.parent.name for path in ROOT.glob("src/extras/*/__init__.py")}
EXTRAS = {
    name: (f"src/extras/{name}/*", f"tests/extras/{name}/*")
    for name in sorted({*_LISTED, *_PRESENT})
}
DELETED = EXTRAS.keys() - _PRESENT  # from this copy of the template, by hand
FOR_LANGUAGE_MODELS = (
    *("*/hf.*", "*/hf_export.py", "*/bits_per_byte.py", "*/loading/tables.py"),
    *("*/loading/cache.py", "tests/language.py", "docs/language-models.md"),
)
OF_SWEEPS = ("scripts/compare.py", "scripts/reproduce.py", "docs/paper.md", "docs/paper.png")
SOAK = ("scripts/soak.py", "tests/scripts/test_soak.py")


def files(without: Collection[str]) -> tuple[list[Path], list[Path]]:
    """Those that the project gets, and those that it does not."""
    patterns = [*OF_THE_TEMPLATE, *(each for name in without for each in (EXAMPLES | EXTRAS)[name])]
    patterns += FOR_LANGUAGE_MODELS if {"sft", "pretrain"} <= set(without) else ()
    patterns += SOAK if {"fsdp", "slices"} & set(without) else ()
    patterns += OF_SWEEPS if "sweeps" in without else ()
    found = (path for part in PARTS for path in (ROOT / part, *(ROOT / part).rglob("*")))
    names = (path.relative_to(ROOT) for path in found if path.is_file())
    sources = [name for name in names if not _matches(name, NO_SOURCE)]
    gone = [name for name in sources if _matches(name, patterns)]
    return [name for name in sources if name not in gone], gone


def _matches(file: Path, patterns: Collection[str]) -> bool:
    return any(fnmatch(file.as_posix(), pattern) for pattern in patterns)


def mentions(gone: list[Path]) -> re.Pattern:
    """Finds the name of anything in these files."""
    names = {f"extras/{name}" for name in DELETED}
    for file in gone:
        if file.parts[:2] == ("src", "extras"):
            names.add(f"extras/{file.parts[2]}")
        if file.parent.parent.name == "conf":
            names.add(f"{file.parent.name}={file.stem}")
        if file.parent.name in ("docs", "scripts"):
            names.add(file.name)
    return re.compile(rf"\b({'|'.join(map(re.escape, sorted(names)))})\b")


def without_lines(text: str, gone: re.Pattern) -> str:
    return "".join(line for line in text.splitlines(keepends=True) if not gone.search(line))


def without_passages(page: str, gone: re.Pattern) -> str:
    """Of a page in Markdown."""
    kept, skipped_level = [], None
    for block in re.findall(r"(?ms)^```.*?^```\n|(?:^[^\n]+\n)+", page):
        heading = re.match(r"#+(?= )", block)
        if heading and (skipped_level is None or len(heading[0]) <= skipped_level):
            skipped_level = len(heading[0]) if gone.search(block) else None
        if skipped_level is None:
            # A row of a table, an item of a list or a line of code can go by itself.
            start = r"(?m)^(?=.)" if block.startswith(("|", "```")) else r"(?m)^(?=- )"
            rest = "".join(each for each in re.split(start, block) if not gone.search(each))
            is_a_bare_header = rest.startswith("|") and rest.count("\n") == 2
            kept += [rest] if rest and not is_a_bare_header else []
    return "\n".join(kept)
