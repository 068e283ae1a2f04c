"""Every random draw is seeded from a purpose and a few numbers, so no generator is ever saved."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive(*parts: int | str) -> int:
    """A 63-bit seed that is the same on every machine."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def seed_all(*parts: int | str, device: torch.device | None = None) -> None:
    """Seeds `random`, NumPy and torch, on the CPU and on `device`."""
    seed = derive(*parts)
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def generator(*parts: int | str) -> np.random.RandomState:
    """NumPy has frozen this generator's stream, so orders and splits survive upgrades."""
    return np.random.RandomState(derive(*parts) % 2**32)


@contextmanager
def preserved(device: torch.device | None = None) -> Iterator[None]:
    """Gives a caller its generators back, so that its own draws do not repeat after each call."""
    python, numpy = random.getstate(), np.random.get_state()
    gpus = [device] if device and device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def host_state() -> tuple:
    """Changes whenever something draws from one of the CPU's generators."""
    _, keys, position, *_ = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), np.asarray(keys).tobytes(), position, torch_state
