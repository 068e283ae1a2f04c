"""A stored run may be a stranger's, and its config names code to call. This says which may be.

Allowed are the user's own code, what the user's own configs name, and the classes of models,
datasets, transforms, optimizers and schedulers. `trust=true` allows everything.
"""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from omegaconf.errors import OmegaConfBaseException

from ... import extras
from ...utils.errors import Refused, first_few
from ...utils.project import PACKAGE, ROOT, is_own
from ...utils.trees import leaves
from . import Config, as_node, nested_targets, resolve, shown
from .hydra_private import locate

_TARGET = re.compile(r"""_target_["']?\s*[:=]\s*["']?(\$\{pkg:[\w.]+\}|[\w.]+)""")
_TRANSFORMS = re.compile(r"(^|\.)(albumentations|transforms|augmentations?)(\.|$)")
_RUNS_A_PROGRAM = re.compile(r"/|wrap|export")  # among sbatch's options


def check(
    stored: Config, source: Path, config_dir: str | None = None, named: Sequence[str] = ()
) -> None:
    """`source` is the run or its checkpoint. `named` are the user's overrides."""
    with suppress(OmegaConfBaseException):  # a `_target_` may be an interpolation
        stored = resolve(as_node(stored))
    homes = _folders_of_runs(source)
    written = _named_targets(
        named, [ROOT / "conf", extras.HERE, *map(Path, filter(None, [config_dir]))], homes
    )
    doubtful = [
        f"{key.lstrip('.')}._target_: {shown(section['_target_'])}"
        for key, section in nested_targets(stored)
        if not _is_allowed(_dotted(section["_target_"]), written, homes)
    ]
    given = {override.partition("=")[0].lstrip("+~") for override in named}
    doubtful += [f"{key}: {shown(value)}" for key, value in _commands(stored) if key not in given]
    if doubtful:
        raise Refused(
            f"{source} would run code that is neither yours, nor named in your configs:"
            f"{first_few(doubtful)}\nIf you trust that run, add trust=true. For load_run, it is "
            "trust=True."
        )


def _commands(config: Config) -> Iterator[tuple[str, Any]]:
    """The other ways in which a config can have code run."""
    for place, value in leaves(config).items():
        key = re.sub(r"(\.\d+)+$", "", place)  # a list's items go by its key
        is_remote_code = key.endswith("trust_remote_code") and value
        is_for_a_shell = str(value).startswith("pipe:")  # as webdataset reads it
        is_for_sbatch = key == "launcher.options" and _RUNS_A_PROGRAM.search(str(value))
        if is_remote_code or is_for_a_shell or is_for_sbatch:
            yield key, value


def _dotted(target: Any) -> str:
    return f"{PACKAGE}.{shown(target)}" if str(target).startswith("${pkg:") else str(target)


def _folders_of_runs(source: Path) -> list[Path]:
    """What lies in these may have come with the run."""
    run = source if source.is_dir() else source.parents[source.parent.name == "checkpoints"]
    folders = run.resolve(), Path("runs").resolve()
    return [f for f in folders if not (Path.cwd().is_relative_to(f) or ROOT.is_relative_to(f))]


def _lies_in(file: str | Path, folders: list[Path]) -> bool:
    return any(map(Path(file).resolve().is_relative_to, folders))


def _named_targets(
    overrides: Iterable[str], folders: Iterable[Path], homes: list[Path]
) -> set[str]:
    files = (file for each in folders for file in each.rglob("*.yaml") if not _lies_in(file, homes))
    texts = [re.sub(r"(^|\s)#.*", "", file.read_text("utf-8", "replace")) for file in files]
    texts += [each for each in overrides if not each.startswith(("ckpt=", "resume="))]
    return {_dotted(target) for text in texts for target in _TARGET.findall(text)}


def _is_allowed(target: str, written: set[str], homes: list[Path]) -> bool:
    if target in written:
        return True
    if not _may_be_imported(target, homes):
        return False
    try:
        found = locate(target)
    except (ImportError, ValueError):  # so it cannot be called either, and a later check says why
        return True
    # What counts is where it was defined: one's own module may have imported `system`.
    module = getattr(found, "__module__", None) or ""
    return is_own(module) or (inspect.isclass(found) and _is_a_part_of_training(found))


def _may_be_imported(target: str, homes: list[Path]) -> bool:
    """An import runs a module's code, so this is settled without one."""
    names = target.split(".")
    if names[0] in sys.stdlib_module_names or "__main__" in names[1:] or "${" in target:
        return False
    places: Any = None
    for name in names:
        spec = PathFinder.find_spec(name, places)
        if spec and spec.origin and _lies_in(spec.origin, homes):
            return False
        if not (spec and spec.submodule_search_locations):
            break
        places = list(spec.submodule_search_locations)
    return True


def _is_a_part_of_training(kind: type) -> bool:
    from torch import nn, optim
    from torch.utils import data

    if issubclass(kind, data.IterDataPipe):  # these open and write any file
        return False
    parts = (nn.Module, data.Dataset, optim.Optimizer, optim.lr_scheduler.LRScheduler)
    return issubclass(kind, parts) or bool(_TRANSFORMS.search(kind.__module__))
