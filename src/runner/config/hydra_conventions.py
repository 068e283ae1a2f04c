"""Hydra composes our configs, but does not run our jobs. So of its own settings, some are made to
work here, and each of the others gets a warning that says what to use in its place.
"""

from collections.abc import Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from . import RUN_DIR, Config, schema

_OWN_LOGGING = "What your code logs goes to log.txt. Set up `logging` in your own module."
# By key under `hydra`: its value when no one has set it, and what to do instead.
WITHOUT_EFFECT: dict[str, tuple[Any, str]] = {
    "run.dir": ("outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}", "Set run_dir instead."),
    "sweep.dir": ("multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}", "Set run_dir instead."),
    "sweep.subdir": ("${hydra.job.num}", "A trial's folder is named after its values."),
    "output_subdir": (".hydra", "The config is stored as config.yaml in the run's folder."),
    "job.chdir": (False, f"Write your files to {RUN_DIR}, which is the run's folder."),
    "job.env_set": ({}, "Export these in your shell, or in slurm/multinode.sh."),
    "job.env_copy": ([], "The ranks get all of your variables."),
    "callbacks": ({}, "Use callbacks.NAME or a logger: see docs/extending.md."),
    "verbose": (False, _OWN_LOGGING),
}
USE_OUR_LAUNCHER = (
    "Hydra's launchers are not used here, so this would run on this machine, not on the cluster. "
    "Take hydra/launcher out, and add launcher=slurm: see docs/launching.md."
)


def notices(node: DictConfig, usual_logging: Any) -> Iterator[str]:
    """For each of Hydra's settings that someone has changed, and that has no effect."""
    whole: Any = OmegaConf.to_container(node)
    raw = whole["hydra"]
    for key, (usual, advice) in WITHOUT_EFFECT.items():
        value = raw
        for name in key.split("."):
            value = value[name]
        if value and value != usual and key not in str(whole.get("run_dir")):
            yield f"hydra.{key} has no effect here. {advice}"
    if raw["job_logging"] != usual_logging:
        yield f"hydra.job_logging has no effect here. {_OWN_LOGGING}"
    if not raw["launcher"]["_target_"].endswith("BasicLauncher"):
        yield "hydra/launcher has no effect here. See launcher.parallel and launcher=slurm."


def notices_about_targets(config: Config) -> Iterator[str]:
    for key, section in schema.target_sections(config).items():
        if not isinstance(section, dict):
            continue
        if section.get("_convert_", "all") != "all":
            yield (
                f"{key}._convert_ has no effect here: arguments arrive as plain dicts and lists. "
                "For a DictConfig, call OmegaConf.create on the argument."
            )
        if section.get("_partial_") and key not in ("optimizer", "schedule"):
            yield f"{key}._partial_ has no effect here: the target is called. Take the key out."


def fill_in(hydra: DictConfig, number: int) -> None:
    """What Hydra would set when it starts a job. `number` is the job's place in a sweep."""
    # The run's folder may be unknown yet, and may move later. So this stands for itself, until
    # `with_run_dir` replaces it.
    hydra.runtime.output_dir = f"\\{RUN_DIR}"
    hydra.job.num, hydra.job.id = number, str(number)
    if hydra.job.name == "UNKNOWN_NAME":
        hydra.job.name = "train"
