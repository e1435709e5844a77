"""`RandomState.shuffle`, with the same result and the same draws, for arrays larger than a cache.

NumPy swaps each place, from the last down, with a drawn partner, and waits for memory every time.
Swaps that share no place commute, so nearly all swaps of a short run can be made at once.
"""

import math

import numpy as np
from numpy.random import RandomState

FITS_IN_CACHE = 1 << 20


def shuffle(values: np.ndarray, random: RandomState) -> None:
    stop = len(values)
    while stop > FITS_IN_CACHE:
        start = stop - math.isqrt(stop)  # so that only a few swaps share a place
        bounds = np.arange(stop, start, -1)
        partners = random.randint(bounds)
        for swap in _dependent_swaps(partners, start, stop):
            place, partner = stop - 1 - swap, partners[swap]
            values[place], values[partner] = values[partner], values[place]
            partners[swap] = place
        run = values[start:stop][::-1]
        theirs = values.take(partners)
        values[partners] = run
        run[:] = theirs
        stop = start
    random.shuffle(values[:stop])


def shuffled_range(start: int, stop: int, random: RandomState) -> np.ndarray:
    numbers = np.arange(start, stop, dtype=np.uint32 if stop < 2**32 else np.int64)
    shuffle(numbers, random)
    return numbers


def _dependent_swaps(partners: np.ndarray, start: int, stop: int) -> list[int]:
    """The swaps from `stop` down to `start` that share an index, in order."""
    ordered = np.sort(partners.astype(np.uint32) if stop < 2**32 else partners)
    drawn_twice = ordered[1:][ordered[1:] == ordered[:-1]].tolist()
    in_the_run = ordered[ordered >= start].tolist()
    swaps = {stop - 1 - place for place in in_the_run}
    for partner in {*drawn_twice, *in_the_run}:
        swaps.update(np.flatnonzero(partners == partner).tolist())
    return sorted(swaps)
