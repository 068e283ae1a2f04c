"""A run's folder, as an object."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from ...utils import files
from ...utils.errors import Refused
from ...utils.run_folder import RunFolder, find_checkpoint
from .. import config as configs
from ..config import masks, trust
from ..config.upgrading import upgraded

if TYPE_CHECKING:
    from torch import nn

    from ...engine.data import Batch


@dataclass(frozen=True)
class Run:
    """A training run or an evaluation. All but `model` is read afresh, so it may be live."""

    folder: Path
    trust: bool = field(default=False, compare=False)  # its config may call any `_target_`
    # The config that `fit` was given, with the secrets that the stored one lacks.
    given: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def config(self) -> DictConfig:
        """The resolved config, as config.yaml has it."""
        stored = configs.read(RunFolder(self.folder).config)
        return configs.as_node(configs.with_run_dir(stored, self.folder))

    @property
    def summary(self) -> dict[str, Any]:
        """The content of summary.json."""
        return RunFolder(self.folder).read_summary()

    @property
    def status(self) -> str | None:
        """None while a submitted run waits in the queue."""
        return self.summary.get("status")

    @property
    def metrics(self) -> dict[str, float]:
        """The best checkpoint's validation and test scores."""
        return self.summary.get("metrics", {})

    @property
    def history(self) -> list[dict[str, float]]:
        """The lines of metrics.jsonl."""
        return RunFolder(self.folder).history()

    @property
    def predictions(self) -> list[dict[str, str]]:
        """The rows of an evaluation's predictions.csv."""
        path = RunFolder(self.folder).predictions
        if not path.exists():
            raise Refused(f"{self.folder} has no predictions. Use evaluate(run).predictions.")
        return files.read_csv(path)

    @cached_property
    def model(self) -> "nn.Module":
        """The best checkpoint's model, on the CPU and in eval mode."""
        from ...utils import seeding
        from .. import sections

        saved = self._checkpoint()
        config = self._usable(saved["config"], "model", "task") | {"run_dir": str(self.folder)}
        with seeding.preserved():
            task = sections.task_for(saved, config, saved["data"]["info"], sections.CPU)
        return sections.restore(task, saved).trained_model().eval()

    def batches(self, split: str = "test") -> Iterator["Batch"]:
        """A split's batches as the model sees them, on the CPU and in dataset order."""
        from ...engine.data import what_is_left
        from ...utils import distributed, seeding
        from .. import sections, stored_data

        config = self._usable(configs.resolve(self.config), "data")
        with seeding.preserved(), distributed.alone():  # under torchrun, one rank may ask
            splits = stored_data.with_own_splits(config, self._checkpoint()).data.splits
            if split not in splits:
                raise Refused(f"The data has no {split} split. It has {', '.join(splits)}.")
            plan = replace(sections.single_process_plan(config, sections.CPU), num_workers=0)
            batches = (
                what_is_left(batch) for size, batch in splits[split].eval_batches(plan) if size
            )
        while True:
            with seeding.preserved():  # not around the yield: the caller's draws are its own
                batch = next(batches, None)
            if batch is None:
                return
            yield batch

    def _usable(self, stored: dict[str, Any], *sections: str) -> dict[str, Any]:
        """A stored config of which these sections are about to be built."""
        config = masks.revealed(upgraded(stored), lambda: self.given or _todays_config())
        built = {name: config[name] for name in sections}
        masks.refuse_masks(built)
        if not self.trust:
            trust.check(built, self.folder)
        return config

    def _checkpoint(self) -> dict[str, Any]:
        from ...utils import checkpoint_file

        return checkpoint_file.read(find_checkpoint(self.summary.get("checkpoint", self.folder)))


def _todays_config() -> dict[str, Any]:
    from ..config.composing import Composer

    return OmegaConf.to_container(Composer().compose([]))  # type: ignore[return-value]


def load_run(folder: str | Path, trust: bool = False) -> Run:
    """Opens a run, finished or not. With `trust`, its config may call any `_target_`."""
    found = RunFolder(Path(folder).expanduser().resolve())
    if not found.config.is_file():
        raise Refused(f"{folder} is not a run's folder: it has no config.yaml.")
    found.check_format()
    return Run(found.path, trust)
