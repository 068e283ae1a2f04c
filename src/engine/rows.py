"""`Rows` on their way from `evaluate`, batch by batch, to `score`."""

import copy
import pickle
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..utils.errors import RunFailed
from ..utils.metrics import Rows
from ..utils.torch_private import tree_leaves, tree_map_only

ROWS_LIMIT = 4 * 2**30  # bytes of gathered rows; rank 0 needs about three times that in memory

Column = Tensor | list[Any]


@dataclass
class Piece:
    """One batch's rows."""

    kept: list[bool]  # for each sample that the batch was meant to hold
    columns: dict[str, Column] = field(default_factory=dict)

    def add(self, name: str, rows: Rows) -> None:
        given: Any = rows.tensor
        if isinstance(given, np.ndarray) and given.ndim:
            given = torch.tensor(given.copy()) if given.dtype.kind in "biufc" else given.tolist()
        has_rows = given.ndim > 0 if isinstance(given, Tensor) else isinstance(given, list | tuple)
        if not has_rows or len(given) != sum(self.kept):
            found = len(given) if has_rows else f"a single {type(given).__name__}"
            raise RunFailed(
                f"evaluate() must give {name!r} as Rows with one row for each of the batch's "
                f"{sum(self.kept)} samples, not {found}. To leave a sample out, let the dataset "
                "return None for it."
            )
        if isinstance(given, Tensor):
            self.columns[name] = _on_cpu(given)
        else:  # a copy, in case the task uses its lists again
            self.columns[name] = copy.deepcopy(tree_map_only(Tensor, _on_cpu, list(given)))

    def size_in_bytes(self) -> int:
        leaves = tree_leaves(self.columns)
        others = [leaf for leaf in leaves if not isinstance(leaf, Tensor)]
        tensors = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, Tensor))
        return tensors + (len(pickle.dumps(others)) if others else 0)


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.bfloat16:  # NumPy, which `score` may use, does not have it
        tensor = tensor.float()
    return tensor.detach().to("cpu", copy=True)


def check_limit(expected_bytes: float) -> None:
    if expected_bytes > ROWS_LIMIT:
        raise RunFailed(
            f"The task's Rows would take {expected_bytes / 2**30:.1f} GiB, and the limit is "
            f"{ROWS_LIMIT / 2**30:.0f} GiB. Return smaller rows or a Mean, or use a smaller split."
        )


def in_dataset_order(by_rank: Iterable[list[Piece]]) -> tuple[dict[str, Column], np.ndarray]:
    """The whole columns, and each row's place in the split."""
    # The ranks took the batches in turn, so taking them back in turn restores the order.
    pieces = [piece for piece in chain.from_iterable(zip_longest(*by_rank)) if piece is not None]
    places = np.flatnonzero(np.fromiter(chain.from_iterable(p.kept for p in pieces), bool))
    batches = [piece.columns for piece in pieces if any(piece.kept)]
    names = dict.fromkeys(name for batch in batches for name in batch)
    return {name: _joined(name, [batch.get(name) for batch in batches]) for name in names}, places


def _joined(name: str, parts: Sequence[Any]) -> Column:
    if any(part is None for part in parts):
        raise RunFailed(
            f"evaluate() gives the Rows {name!r} for some batches only, so they would not line up "
            "with the samples. Give them for every batch."
        )
    if all(isinstance(part, list) for part in parts):
        return list(chain.from_iterable(parts))
    if len({part.shape[1:] if isinstance(part, Tensor) else None for part in parts}) > 1:
        raise RunFailed(
            f"The Rows {name!r} differ in shape from batch to batch. For rows of unequal sizes, "
            "always give a list: Rows(list(tensor))."
        )
    return torch.cat(list(parts))
