"""Which kernels torch may choose: deterministic ones, tuned ones, and those that use TF32."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.backends import cudnn

from ..utils.logging.console import say

SHAPE_LIMIT = 16  # cuDNN tunes every convolution again for each new size of its input

_shapes: set[torch.Size] = set()  # global, as cudnn.benchmark is


@contextmanager
def chosen(device: torch.device, deterministic: bool) -> Iterator[None]:
    """Afterwards, a notebook has its own settings back."""
    with ExitStack() as undo:
        if deterministic and not torch.are_deterministic_algorithms_enabled():
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            undo.callback(torch.use_deterministic_algorithms, False)
        if device.type == "cuda":
            undo.callback(setattr, cudnn, "benchmark", cudnn.benchmark)
            undo.callback(_set_tf32_for_convolutions, cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
            undo.callback(_shapes.clear)
            cudnn.benchmark = not deterministic
        yield


def uses_tf32() -> bool:
    """It does after `torch.set_float32_matmul_precision("high")` in your own code."""
    return torch.backends.cuda.matmul.fp32_precision == "tf32"


def settle_fp32(device: torch.device) -> None:
    """Left alone, torch rounds fp32 convolutions to TF32, but not matrix products.

    Here convolutions follow the matrix products. Call it once the user's code has been imported.
    """
    if device.type == "cuda":
        _set_tf32_for_convolutions(uses_tf32())


def _set_tf32_for_convolutions(allowed: bool) -> None:
    cudnn.allow_tf32 = allowed


def note_shape(tensor: Tensor) -> None:
    """Ends cuDNN's tuning once the batches have come in too many sizes."""
    if tensor.ndim >= 3 and cudnn.benchmark:
        _shapes.add(tensor.shape)
        if len(_shapes) > SHAPE_LIMIT:
            cudnn.benchmark = False
            say("The inputs keep changing their size, so cuDNN stops tuning its kernels for each.")
