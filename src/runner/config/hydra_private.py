"""Every use of Hydra's private interface. If a new Hydra breaks one, mend it here.

Its public `compose` and `main` allow only one config folder and one job for each process.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import hydra.utils
from hydra._internal.config_loader_impl import ConfigLoaderImpl as ConfigLoader
from hydra._internal.utils import _locate as locate
from hydra._internal.utils import create_config_search_path
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, open_dict

__all__ = ["ConfigLoader", "create_config_search_path", "locate"]

# ---- What differs between Hydra 1.3 and 1.4

IS_1_3 = hydra.__version__.startswith("1.3.")
VERSION_BASE: dict[str, Any] = {"version_base": "1.3"} if IS_1_3 else {}
REPLACING: dict[str, Any] = {} if IS_1_3 else {"replace": True}
# 1.4 wants a list of the targets that it may call. Your own configs may call any, and trust.py has
# checked a stored one.
ANY_TARGET: dict[str, Any] = {}
if not IS_1_3:
    ANY_TARGET["_execution_whitelist_"] = vars(hydra.utils)["UNSAFE_DISABLE_EXECUTION_CHECKS"]


def apply_overrides(overrides: Sequence[Override], node: DictConfig) -> None:
    ConfigLoader._apply_overrides_to_config(list(overrides), node)


def keep_hydra_section(node: DictConfig) -> None:
    """Takes Hydra's section out of `node`, and keeps it for the node's ${hydra:...}."""
    HydraConfig.instance().set_config(node)
    vars(node)["_hydra_section"] = HydraConfig.instance().cfg
    with open_dict(node):
        del node["hydra"]


def use_hydra_section_of(node: DictConfig) -> None:
    """${hydra:...} reads a global, and another config may have been composed in the meantime."""
    if "_hydra_section" in vars(node):
        HydraConfig.instance().cfg = vars(node)["_hydra_section"]


def as_plain_partial(value: Any) -> Any:
    """Hydra has checked the target of a `_partial_` when it made it. It would check it again in
    every call, which takes longer than reading a sample.
    """
    if isinstance(value, partial) and type(value).__module__.startswith("hydra."):
        return partial(value.func, *value.args, **value.keywords)
    return value
