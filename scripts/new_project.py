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
from pathlib import Path

import leaving_out
from leaving_out import EXAMPLES, EXTRAS, ROOT

OLD = "instep"
# The commits that hold nothing but the template. The newest is the base of the next merge.
FIRST_COMMIT, LATER_COMMIT = f"Start from the {OLD} template", f"Update the {OLD} template"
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
To change the training loop itself, take the tour in [docs/engine.md](docs/engine.md).

## Taking fixes from the template

Commit your work. Then run this in a newer {old}, with this project's folder:

```console
$ python scripts/new_project.py {name} FOLDER --update
```

It is a git merge, so it keeps your edits, and git names any conflict.

To add an extra or an example, put `--with NAME` at its end. This project has left out:
{absent}.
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


def copy(file: Path, folder: Path, name: str, gone: re.Pattern) -> None:
    target = folder / file
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(ROOT / file, target)
    if file.suffix in (".gz", ".png", ".pt", ".safetensors") or file.name == "LICENSE":
        return
    text = target.read_bytes().decode()
    if file.suffix == ".md":
        text = leaving_out.without_passages(text, gone)
    elif file.suffix in (".yaml", ".toml") and file.parts[0] != "tests":
        text = leaving_out.without_lines(text, gone)
    elif file.name == "Makefile":
        text = text.partition("\n.venv/.benchmark:")[0].replace(".benchmark", ".dev")
    target.write_bytes(text.replace(OLD, name).replace(OLD.upper(), name.upper()).encode())


def write(folder: Path, name: str, without: set[str]) -> None:
    kept, gone = leaving_out.files(without)
    for file in kept:
        copy(file, folder, name, leaving_out.mentions(gone))
    text = README.format(name=name, old=OLD, absent=", ".join(sorted(without)) or "none")
    (folder / "README.md").write_text(text, "utf-8")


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


def create(folder: Path, name: str, without: set[str]) -> int:
    write(folder, name, without)
    git(folder, "init", "--initial-branch=main")
    git(folder, "add", "--all")
    git(folder, *author(folder), "commit", "--message", FIRST_COMMIT)
    print(f"{name} is ready in {folder}. Go there and run: make train")
    return 0


def update(folder: Path, name: str, without: set[str]) -> int:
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


def left_out_of(folder: Path) -> set[str]:
    """What the project's last template lacks. Before there were extras, it had all of them."""
    files = git(folder, "ls-tree", "-r", "--name-only", last_template(folder)).splitlines()
    examples = {name for name in EXAMPLES if f"conf/experiment/{name}.yaml" not in files}
    extras = {name for name in EXTRAS if f"src/extras/{name}/__init__.py" not in files}
    return examples | (extras if "src/extras/__init__.py" in files else set())


def main() -> int:
    parts = [*EXTRAS, *EXAMPLES]
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Parts: {', '.join(parts)}.")
    parser.add_argument("name", help="of the package and its commands, such as my_project")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    parser.add_argument("--minimal", action="store_true", help="only the core and classification")
    several: dict = {"nargs": "+", "action": "extend", "default": [], "metavar": "PART"}
    parser.add_argument("--with", dest="wanted", choices=parts, help="parts to have", **several)
    parser.add_argument("--without", choices=parts, help="parts to leave out", **several)
    parser.add_argument("--update", action="store_true", help="merge into the project there")
    arguments = parser.parse_args()
    name, folder, wanted = arguments.name, arguments.folder, set(arguments.wanted)
    if problem := check(name, folder, arguments.update):
        parser.exit(2, f"Error: {problem}\n")

    wanted |= {"shakespeare"} if "pretrain" in wanted else set()  # it has the GPT
    if both := wanted & set(arguments.without):
        parser.exit(2, f"Error: --with needs {min(both)}, which --without names. Choose one.\n")
    without = left_out_of(folder) if arguments.update else set()
    without = (without | set(parts if arguments.minimal else ()) | set(arguments.without)) - wanted
    without |= leaving_out.DELETED
    if "shakespeare" in without and "pretrain" not in without:
        print("pretrain is left out too, since it needs shakespeare's GPT.")
        without.add("pretrain")
    return (update if arguments.update else create)(folder, name, without)


if __name__ == "__main__":
    sys.exit(main())
