"""A shuffled order that is worked out from the index, so it needs no memory at any size."""

import numpy as np

from . import seeding

ROUNDS = 8
# Stored runs depend on every number here. These are SplitMix64's.
_MIXERS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def permuted(places: np.ndarray, size: int, *key: int | str) -> np.ndarray:
    """What stands at these places in the order of `range(size)` that belongs to `key`.

    A Feistel network shuffles all numbers of so many bits: each round adds a scrambled copy of one
    half of the bits to the other half, which can be undone, so no two numbers meet. A result beyond
    `size` goes through it again, until it lies within.
    """
    half = np.uint64(max(((size - 1).bit_length() + 1) // 2, 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    keys = [np.uint64(seeding.derive(*key, turn)) for turn in range(ROUNDS)]
    result, open_places = places.astype(np.uint64), np.arange(len(places))
    while len(open_places):
        left, right = result[open_places] >> half, result[open_places] & mask
        for round_key in keys:
            left, right = right, (left + _scrambled(right + round_key)) & mask
        result[open_places] = (left << half) | right
        open_places = open_places[result[open_places] >= size]
    return result.astype(np.int64)


def _scrambled(numbers: np.ndarray) -> np.ndarray:
    for shift, factor in _MIXERS:
        numbers = (numbers ^ (numbers >> np.uint64(shift))) * np.uint64(factor)
    return numbers ^ (numbers >> np.uint64(31))
