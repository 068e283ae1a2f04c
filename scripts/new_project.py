"""Makes a renamed copy of this template, with a git repository and a README of its own.

With --update, it merges today's template into a copy that it made earlier.
"""

import argparse
import keyword
import os
import re
import shutil
import subprocess
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OLD = "instep"
# The commits that hold nothing but the template. The newest is the base of the next merge.
FIRST_COMMIT, LATER_COMMIT = f"Start from the {OLD} template", f"Update the {OLD} template"
PARTS = (
    *("src", "conf", "slurm", "scripts", "tests", "docs", "notebooks", ".ci", ".github"),
    *(
        ".gitignore",
        ".pre-commit-config.yaml",
        "environment.yml",
        "pyproject.toml",
        "Makefile",
        "LICENSE",
    ),
)
LEFT_OUT = (
    *("*__pycache__*", "*.ipynb_checkpoints*", "*.egg-info*", "*/runs/*", "conf/local/*.yaml"),
    *("scripts/new_project.py", "tests/scripts/test_new_project.py", "docs/forking.md"),
    *("tests/released/test_interface.py", "tests/released/*.yaml"),  # a fork has its own keys
    *("scripts/benchmark*", "tests/scripts/test_benchmark.py", "docs/performance.md"),
)
EXAMPLES = {
    "retrieval": ("*/retrieval.*", "*/embedding_scores.py", "*/test_retrieval.py"),
    "gan": ("*/gan.*", "*/test_gan.py"),
    "shakespeare": ("*/shakespeare*.yaml", "*language_model.*", "*/gpt.*", "*/data/text.*"),
    "sft": ("*/sft.*", "*/test_sft*", "*/data/pairs*", "*/test_pairs.py"),
    "pretrain": ("*pretrain.*", "*/data/tokens*", "*/make_tokens.py"),
}
# For the last two:
HUGGING_FACE = ("*/hf.*", "*/hf_export.py", "*/bits_per_byte.py", "tests/language.py")
# A package of one of these names would hide something that the project imports.
TAKEN = {
    *(OLD, "src", "conf", "tests", "scripts", "slurm", "bootstrap", "data", "runs"),
    *("torch", "torchvision", "hydra", "omegaconf", "wandb", "rich", "matplotlib", "numpy", "yaml"),
    *("pytest", "hypothesis", "psutil", "sklearn", "scipy", "optuna", "tensorboard", "lightning"),
    *("pydantic", "filelock", "transformers", "peft", "tokenizers", "datasets"),
    *("accelerate", "triton", "sympy", "requests", "click", "packaging", "setuptools", "pip"),
}
README = """\
# {name}

A PyTorch research project, made from the {old} template.

```bash
make train
python src/train.py trainer.gpus=2 +early_stop=loss
make test
```

`make` sets up `.venv`; activate it for the `python` commands. On a cluster:

```bash
sbatch slurm/multinode.sh
```

Your work goes in `conf/`, `src/models/`, `src/data/`, `src/tasks/` and `src/callbacks/`. Start
with [docs/tutorial.md](docs/tutorial.md); [docs/config.md](docs/config.md) lists every key.

## Taking fixes from the template

Commit your work. Then run this in a newer {old}, with this project's folder:

```console
$ python scripts/new_project.py {arguments} --update
```

It is a git merge, so it keeps your edits, and git names any conflict.
"""


def check(name: str, folder: Path, update: bool) -> str | None:
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name):
        better = (
            "_".join(re.findall(r"[a-z0-9]+", name.lower())).lstrip("0123456789_") or "my_project"
        )
        return f"{name!r} cannot name a Python package. Use lower case and underscores: {better}"
    if keyword.iskeyword(name) or name in sys.stdlib_module_names or name in TAKEN:
        return f"{name!r} is taken by Python or a package that the project needs. Choose another."
    if shutil.which("git") is None:
        return "git is not installed."
    if update:
        return check_update(name, folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        return f"{folder} is not an empty folder. Choose a new one, or add --update."
    return None


def check_update(name: str, folder: Path) -> str | None:
    if not ((folder / ".git").exists() and (base := last_template(folder))):
        return f'{folder} has no commit "{FIRST_COMMIT}". Name a project with its whole history.'
    if f'name = "{name}"' not in git(folder, "show", f"{base}:pyproject.toml"):
        return f"The project in {folder} was not made under the name {name}. Give its own."
    if git(folder, "status", "--porcelain", "--untracked-files=no"):
        return f"{folder} has changes that are not committed. Commit them first."
    return None


def files(without: list[str]) -> list[Path]:
    patterns = [*LEFT_OUT, *(pattern for example in without for pattern in EXAMPLES[example])]
    if {"sft", "pretrain"} <= set(without):
        patterns += HUGGING_FACE
    found = (path for part in PARTS for path in (ROOT / part, *(ROOT / part).rglob("*")))
    names = (path.relative_to(ROOT) for path in found if path.is_file())
    return [name for name in names if not any(fnmatch(name.as_posix(), p) for p in patterns)]


def copy(file: Path, folder: Path, name: str, without: list[str]) -> None:
    target = folder / file
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / file, target)
    if file.suffix in (".gz", ".png", ".pt", ".safetensors") or file.name == "LICENSE":
        return
    text = target.read_text("utf-8")
    if file.suffix == ".md":  # an example has a section of its own, and rows in tables
        for example in without:
            text = re.sub(rf"(?ms)^## `experiment={example}.*?(?=^## |\Z)", "", text)
            text = re.sub(rf"(?m)^\|.*experiment={example}.*\n", "", text)
        text = re.sub(r"(?m)^\|.*scripts/benchmark\.py.*\n", "", text)
    elif file.name == "pyproject.toml":
        text = re.sub(r"(?m)^benchmark = .*\n", "", text)
    elif file.name == "Makefile":
        text = text.partition("\n.venv/.benchmark:")[0].replace(".benchmark", ".dev")
    target.write_text(text.replace(OLD, name).replace(OLD.upper(), name.upper()), "utf-8")


def write(folder: Path, name: str, without: list[str]) -> None:
    for file in files(without):
        copy(file, folder, name, without)
    again = " ".join([name, "FOLDER", *["--without"] * bool(without), *without])
    (folder / "README.md").write_text(README.format(name=name, old=OLD, arguments=again), "utf-8")


def git(folder: Path, *words: str, check: bool = True, **variables: str) -> str:
    options = {"cwd": folder, "env": os.environ | variables, "capture_output": True, "text": True}
    return subprocess.run(["git", *words], check=check, **options).stdout.strip()


def author(folder: Path) -> list[str]:
    known = all(git(folder, "config", key, check=False) for key in ("user.name", "user.email"))
    return [] if known else ["-c", "user.name=new_project.py", "-c", "user.email="]


def last_template(folder: Path) -> str:
    log = git(folder, "log", "--topo-order", "--format=%H %s", check=False)
    commits = (line.partition(" ") for line in log.splitlines())
    return next((id_ for id_, _, title in commits if title in (FIRST_COMMIT, LATER_COMMIT)), "")


def create(folder: Path, name: str, without: list[str]) -> int:
    write(folder, name, without)
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, *author(folder), "commit", "--message", FIRST_COMMIT)
    print(f"{name} is ready in {folder}. Go there and run: make train")
    return 0


def update(folder: Path, name: str, without: list[str]) -> int:
    """Commits today's template on top of the last one, and lets git merge that."""
    base = last_template(folder)
    with tempfile.TemporaryDirectory() as scratch:
        write(Path(scratch, "files"), name, without)
        apart = {"GIT_WORK_TREE": f"{scratch}/files", "GIT_INDEX_FILE": f"{scratch}/index"}
        git(folder, "add", "--all", **apart)
        tree = git(folder, "write-tree", **apart)
    if tree == git(folder, "rev-parse", f"{base}^{{tree}}"):
        print(f"{name} already has this template.")
        return 0
    new = git(folder, *author(folder), "commit-tree", tree, "-p", base, "-m", LATER_COMMIT)
    merge = ["git", *author(folder), "merge", "--no-ff", "-m", f"Merge the newer {OLD}", new]
    return subprocess.run(merge, cwd=folder, check=False).returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", help="of the package and its commands, such as my_project")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--without", nargs="+", default=[], choices=EXAMPLES, help="examples to leave out"
    )
    parser.add_argument("--update", action="store_true", help="merge into the project there")
    arguments = parser.parse_args()
    name, folder, without = arguments.name, arguments.folder, arguments.without
    if "shakespeare" in without and "pretrain" not in without:
        print("pretrain is left out too, since it needs shakespeare's GPT.")
        without.append("pretrain")
    if problem := check(name, folder, arguments.update):
        parser.exit(2, f"Error: {problem}\n")
    return (update if arguments.update else create)(folder, name, without)


if __name__ == "__main__":
    sys.exit(main())
