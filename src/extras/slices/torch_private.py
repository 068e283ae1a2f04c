"""This extra's uses of torch's private interface: one call for a whole list of tensors."""

import torch
from torch import Tensor


def add_all_(tensors: list[Tensor], terms: list[Tensor]) -> None:
    torch._foreach_add_(tensors, terms)


def copy_all_(tensors: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(tensors, sources)
