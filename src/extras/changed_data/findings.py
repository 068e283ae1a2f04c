"""What a search for training samples finds, and when two things count as alike."""

from dataclasses import dataclass, field

import numpy as np

LEAST_SKETCHES = 6  # with fewer, a likeness may be chance


@dataclass(frozen=True)
class Overlap:
    """What other data has in common with the run's training samples."""

    positions: list[int] = field(default_factory=list)
    is_complete: bool = True  # or there are more, and we cannot tell which
    doubt: str = ""  # why overlap is not ruled out
    is_similar: bool = False  # no sample was found, but it may be the same data, prepared otherwise


def few(count: int, of: int) -> bool:
    """So many samples may be mended or missing, and the data is still the same."""
    return count <= max(of // 20, min(3, of // 4))


def look_alike(old: np.ndarray, new: np.ndarray) -> bool:
    """Whether most new sketches are nearer to their own old one than to any other."""
    if len(old) < LEAST_SKETCHES:
        return False

    def standardised(sketches: np.ndarray) -> np.ndarray:
        return (sketches - sketches.mean(0)) / (sketches.std(0) + 1e-12)

    distances = np.square(standardised(old)[:, None] - standardised(new)[None]).sum(2)
    return bool((distances.argmin(0) == np.arange(len(old))).mean() > 0.5)
