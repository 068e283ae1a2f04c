"""`checkpoint.save_frozen=false`: a checkpoint leaves out what building the model gives anyway."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from .. import Extra

if TYPE_CHECKING:
    from ...engine.checkpoints import Store
    from ...engine.data import Data


class Main(Extra):
    def store(self, data: "Data", saved: Mapping[str, Any] | None) -> "Store":
        from .leaving_out import hashes_as_built, leave_out

        built = (saved or {}).get("left_out") or hashes_as_built(self.config, data)
        return partial(leave_out, built)
