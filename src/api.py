"""The commands, from Python. They can be called any number of times, in any order."""

from collections.abc import Sequence
from pathlib import Path

from omegaconf import DictConfig, OmegaConf

from .runner.cli import preparing
from .runner.config import checks, quoted
from .runner.config.composing import Composer, parse
from .runner.launch import naming
from .runner.launch.rank_info import exit_with_torchrun
from .runner.report.run import Run
from .utils import signals
from .utils.errors import Refused

exit_with_torchrun()


def load_config(overrides: Sequence[str] = (), config_dir: str | Path | None = None) -> DictConfig:
    """The config that `src/train.py` would compose. Edit it as you like, then `fit` it."""
    node = preparing.training_config(_composer(config_dir), parse(_listed(overrides)))
    checks.check_keys(OmegaConf.to_container(node))  # type: ignore[arg-type]
    return node


def fit(config: DictConfig) -> Run:
    """Trains, tests the best checkpoint, and returns the run.

    Raises `Refused` for bad input and `RunFailed` for a broken run. On an interrupt the ranks
    save, and then `KeyboardInterrupt` is raised.
    """
    if config.get("resume") is not None and not Path(config.resume).is_file():
        raise Refused("Give resume= to load_config, which reads the stored config.")
    return _run("train", config, "fit(load_config(...))")


def evaluate(
    ckpt: Run | str | Path, overrides: Sequence[str] = (), config_dir: str | Path | None = None
) -> Run:
    """Scores a run's best checkpoint, or a checkpoint file, as `src/eval.py` does."""
    source = quoted(str(ckpt.folder if isinstance(ckpt, Run) else ckpt))
    trusted = ["trust=true"] if isinstance(ckpt, Run) and ckpt.trust else []
    parsed = parse([f"ckpt={source}", *trusted, *_listed(overrides)])
    given = ckpt.given if isinstance(ckpt, Run) else {}
    config = preparing.evaluation_config(_composer(config_dir), parsed, given)
    return _run("eval", config, "evaluate(...)")


def _run(kind: str, config: DictConfig, command: str) -> Run:
    from .runner.launch.start import start

    job = naming.recall_first_start(config) if kind == "train" else None
    checked = checks.checked(config)
    preparing.warn_of_ignored_keys(checked)
    request = preparing.request(kind, checked, command, "fit(load_config([resume={}]))", job)
    with signals.listening():
        folder = start(request)
        signals.raise_if_stopped()  # an interrupt that came too late for the ranks is still one
    assert folder is not None
    return Run(folder, trust=True, given=checked)  # it has just run that config


def _composer(config_dir: str | Path | None) -> Composer:
    return Composer(None if config_dir is None else str(config_dir))


def _listed(overrides: Sequence[str]) -> Sequence[str]:
    if isinstance(overrides, str):
        raise Refused(f"Give the overrides as a list: {overrides.split()}")
    return overrides
