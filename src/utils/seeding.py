"""Every random draw is seeded from a purpose and a few numbers, so a resumed run repeats it."""

import hashlib
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from . import devices


class HostGenerator(NamedTuple):
    """One of the CPU's global generators."""

    seed: Callable[[int], object]
    draw: Callable[[], float]


HOST_GENERATORS = (
    HostGenerator(random.seed, random.random),
    HostGenerator(lambda seed: np.random.seed(seed % 2**32), np.random.random_sample),
    HostGenerator(
        torch.default_generator.manual_seed,
        lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    ),
)


def derive(*parts: int | str) -> int:
    """A 63-bit seed that is the same on every machine."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    """Seeds `random`, NumPy and torch, on the CPU and on `device`."""
    seed = derive(*parts)
    for each in HOST_GENERATORS:
        each.seed(seed)
    if device is not None and devices.is_accelerator(device):
        devices.module(device).manual_seed(seed)  # of the current device, which a job has set


def generator(*parts: int | str) -> np.random.RandomState:
    """NumPy has frozen this generator's stream, so orders and splits survive upgrades."""
    return np.random.RandomState(derive(*parts) % 2**32)


def bookmark(device: torch.device | None = None) -> Callable[[], None]:
    """Returns a function that takes all generators back to where they are now."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    gpu = devices.module(device) if device and devices.is_accelerator(device) else None
    on_gpu = gpu and gpu.get_rng_state(device)

    def go_back() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if gpu:
            gpu.set_rng_state(on_gpu, device)

    return go_back


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Gives a caller its generators back, so that its own draws do not repeat after each call."""
    go_back = bookmark(device)
    try:
        yield
    finally:
        go_back()


def host_state() -> tuple:
    """Changes whenever something draws from one of the CPU's generators."""
    _, keys, *rest = np.random.get_state()
    return (
        random.getstate(),
        np.asarray(keys).tobytes(),
        *rest,
        torch.get_rng_state().numpy().tobytes(),
    )


# ---- Generators that the user's code has made for itself

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)


def is_global(generator: Any) -> bool:
    """scipy and scikit-learn keep hold of NumPy's."""
    ours = (random.seed.__self__, np.random.rand.__self__, torch.default_generator)  # type: ignore[attr-defined]
    return any(generator is each for each in ours)


def reseed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def state_of(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    with np.printoptions(threshold=sys.maxsize):
        return repr(_state(generator)).encode()


def copy_state(source: Any, to: Any) -> None:
    if isinstance(to, torch.Generator):
        if source.device.type == to.device.type:  # another kind of device draws in another way
            to.set_state(source.get_state())
    elif isinstance(to, np.random.Generator):
        to.bit_generator.state = _state(source)
    else:
        (to.setstate if isinstance(to, random.Random) else to.set_state)(_state(source))


def _state(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()
