"""A tensor whose values lie elsewhere, in a file or on other ranks, until something needs them."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from .torch_private import tree_map_only

# What can be answered without the values.
_DESCRIBING = frozenset(
    {"shape", "size", "ndim", "dim", "numel", "nelement", "nbytes", "element_size", "__len__"}
    | {"dtype", "is_floating_point", "is_complex", "is_quantized", "layout", "is_sparse"}
    | {"device", "is_cuda", "is_cpu", "is_meta", "is_nested", "is_leaf", "grad_fn"}
    | {"requires_grad", "requires_grad_", "_version", "__hash__"}
)


class Deferred(Tensor):
    """Every operation on it runs on what `fetch` returns. It takes no memory of its own."""

    @classmethod
    def shaped(cls, shape: Any, dtype: torch.dtype, device: torch.device) -> Self:
        # Compiled code that bypasses Python would see NaN, rather than a plausible number.
        filler = torch.nan if dtype.is_floating_point else 0
        return torch.full((), filler, dtype=dtype, device=device).expand(shape).as_subclass(cls)

    def fetch(self, operation: str) -> Tensor:
        raise NotImplementedError

    @classmethod
    def __torch_function__(
        cls, function: Callable, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = operation = getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):  # of an attribute, such as `shape`
            name = function.__self__.__name__  # type: ignore[attr-defined]
            operation = name if operation == "__get__" else f"set {name}"
        if name in _DESCRIBING:
            return super().__torch_function__(function, types, args, kwargs or {})
        args, kwargs = tree_map_only(Deferred, lambda each: each.fetch(operation), (args, kwargs))
        return function(*args, **kwargs or {})
