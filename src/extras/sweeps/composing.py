"""Composes each trial's config."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from ...runner.config import RUN_DIR
from ...runner.config.composing import Composer, lines, parse
from ...runner.config.hydra_private import apply_overrides


def swept_in_files(settings: DictConfig, overrides: Sequence[Override]) -> list[Override]:
    """What `hydra.sweeper.params` sweeps, unless the command line has a say."""
    own = {each.key_or_group for each in overrides}
    params = settings.hydra.sweeper.get("params") or {}
    return parse([f"{key}={value}" for key, value in params.items() if key not in own])


@dataclass
class TrialConfigs:
    """Composing is slow, so trials that choose the same options share one base."""

    composer: Composer
    sweep: Path
    bases: dict[tuple[str, ...], DictConfig] = field(default_factory=dict)

    def compose(self, overrides: Sequence[Override], number: int) -> DictConfig:
        groups = [each for each in overrides if self.composer.is_group(each) or _is_for_hydra(each)]
        if (key := tuple(lines(groups))) not in self.bases:
            self.bases[key] = self._compose_anew(groups, number)
        node = copy.deepcopy(self.bases[key])
        with self.composer.in_plain_words(overrides):
            apply_overrides([each for each in overrides if each not in groups], node)
        # Hydra's own section differs from trial to trial, as in ${hydra:job.num}.
        if "${hydra:" in str(OmegaConf.to_container(node)).replace(RUN_DIR, ""):
            return self._compose_anew(overrides, number)
        return node

    def _compose_anew(self, overrides: Sequence[Override], number: int) -> DictConfig:
        node = self.composer.with_hydra(overrides)
        node.hydra.sweep.dir = str(self.sweep).replace("${", "\\${")
        return self.composer.for_job(node, number)


def _is_for_hydra(override: Override) -> bool:
    return override.key_or_group.partition(".")[0] == "hydra"
