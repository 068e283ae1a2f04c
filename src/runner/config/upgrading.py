"""Brings a stored config up to date, once, when it is read. All other code sees only today's."""

import copy
from typing import Any

from ... import extras
from ...utils.trees import flatten

Config = dict[str, Any]
# Keys that an older run lacks, with the value that it had in effect.
LATER_KEYS: Config = {
    "trust": False,
    "init_part": None,
    "callbacks": {},
    "trainer.max_tokens": None,
    "trainer.rank_zero_buffers": False,
    "data.skip_unreadable": 0,
    "checkpoint.keep_every": None,
    "launcher.restarts": 0,
}
MOVED_TARGETS = {"${pkg:engine.optimizers.muon.muon}": "${pkg:extras.muon.muon}"}


def upgraded(stored: Config) -> Config:
    config = with_moved_targets(stored)
    for key, value in LATER_KEYS.items():
        section, name = _place_of(key, config)
        section.setdefault(name, copy.copy(value))
    return without_unused_keys(config)


def with_moved_targets(config: Config) -> Config:
    config = copy.deepcopy(config)
    optimizer = config.get("optimizer") or {}
    if optimizer.get("_target_") in MOVED_TARGETS:
        optimizer["_target_"] = MOVED_TARGETS[optimizer["_target_"]]
    if (config.get("logger") or {}).get("kind") == "tensorboard":
        config["logger"] = {"_target_": "${pkg:extras.tensorboard.logger.TensorBoard}"}
    return config


def without_unused_keys(config: Config, *, also_if_on: bool = False) -> Config:
    """Without the keys of extras that this project lacks. Those that are on stay, to be refused."""
    config, present = copy.deepcopy(config), extras.present()
    for key, value in flatten(config).items():
        each = extras.KEYS.get(key)
        if each and each.extra not in present and (also_if_on or value == each.off):
            section, name = _place_of(key, config)
            del section[name]
            if not section:  # the extra had a section of its own
                del config[key.partition(".")[0]]
    for (key, value), each in extras.VALUES.items() if also_if_on else ():
        section, name = _place_of(key, config)
        if each.extra not in present and section.get(name) == value:
            section[name] = each.off
    return config


def _place_of(key: str, config: Config) -> tuple[Config, str]:
    section, _, name = key.rpartition(".")
    return config.setdefault(section, {}) if section else config, name
