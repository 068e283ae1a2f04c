"""Images with more than 8 bits: which of their values become black, and which white.

One range serves the whole folder, so a brighter image stays brighter.
"""

from collections.abc import Sequence

import numpy as np

from ...utils.errors import Refused, first_few
from ...utils.logging.console import say, warn

Ranges = dict[str, list[float]]  # by depth: the values of black and of white
FIRST_RELEASE: Ranges = {"integer": [0, 2**16], "float": [0, 256]}
LEAST_LEVELS = 8  # of the 256 greys; an image with fewer has lost its contrast


def ranges(facts: np.ndarray, paths: Sequence[str], known: Ranges, strict: bool) -> Ranges:
    """`known` has the ranges that a model was trained with."""
    found = dict(known)
    for depth in {"integer", "float"} & set(facts["depth"]) - known.keys():
        own = facts[facts["depth"] == depth]
        low, high = float(own["low"].min()), float(own["high"].max())
        if depth == "integer" and low >= 0 and high < 2**16:  # 8, 10, 12, 14 or 16 bits
            low, high = 0, next(2**bits for bits in range(8, 17, 2) if high < 2**bits)
        found[depth] = [low, high if high > low else low + 1]
        if found[depth] != FIRST_RELEASE[depth]:
            say(f"In the {depth} images, {low:g} is black and {high:g} is white.")

    # Pillow reads 16-bit colour by its upper 8 bits, so there is no other range to choose.
    for depth, (low, high) in (found | {"colour": [0, 256]}).items():
        varied = np.flatnonzero((facts["depth"] == depth) & (facts["high"] > facts["low"]))
        spans = facts["high"][varied].clip(low, high) - facts["low"][varied].clip(low, high)
        least = 4 * LEAST_LEVELS if depth == "colour" else LEAST_LEVELS
        flat = [paths[each] for each in varied[256 * spans / (high - low) < least]]
        if len(flat) > len(varied) / 4:  # a few may simply be dark
            problem = (
                f"{len(flat)} images would be almost one shade, with {low:g} as black and {high:g} "
                f"as white. Convert the images to 8 bits, with the scale that you want:"
                f"{first_few(flat, 3)}"
            )
            if strict:
                raise Refused(problem)
            warn(problem)
    return found
