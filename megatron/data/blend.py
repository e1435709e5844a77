"""Which source each position of a blend reads, by GPT-NeoX's greedy rule.

Position p goes to the source with the largest `weight * max(p, 1) - samples given so far`.
That is sequential, but it soon forgets a wrong state. So a block of positions is cut into lanes
that run side by side from guessed counts. A lane whose guess is not what the lane before it ended
with runs again. Once every seam agrees, the result is exactly the sequential one.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from megatron.data.cache import ArrayCache, Arrays

LANES = 1024
LANE_LENGTH = 1024
RUN_UP = 128  # positions before a lane's start, in which most wrong guesses mend themselves
BLOCKS_PER_MARK = 8  # the counts at each mark are cached, so that a resume starts near its place


class Lanes(NamedTuple):
    """The source and its sample number at each [place, lane]; the last counts [lane, source]."""

    sources: np.ndarray
    numbers: np.ndarray
    counts: np.ndarray


class Blend:
    """An endless interleaving of sources, whose weights sum to 1."""

    def __init__(self, weights: Sequence[float], cache: ArrayCache) -> None:
        self._weights = np.array(weights, np.float64)
        self._cache = cache
        self._counts_before = {0: np.zeros(len(weights))}
        self._block = lru_cache(maxsize=2)(self._run_block)

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each position, its source and how many samples that source gave before it."""
        if len(self._weights) == 1:
            return np.zeros_like(positions), positions
        blocks, within = np.divmod(positions, LANES * LANE_LENGTH)
        lanes, places = np.divmod(within, LANE_LENGTH)
        sources, numbers = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(blocks).tolist():
            self._pass_marks(number)
            self._walk_to(number)
            block, here = self._block(number), blocks == number
            sources[here] = block.sources[places[here], lanes[here]]
            numbers[here] = block.numbers[places[here], lanes[here]]
        return sources, numbers

    def _pass_marks(self, block: int) -> None:
        for mark in range(BLOCKS_PER_MARK, block + 1, BLOCKS_PER_MARK):
            if mark not in self._counts_before:
                inputs = [self._weights.tolist(), mark * LANES * LANE_LENGTH]
                stored = self._cache.get("blend", inputs, partial(self._walk_to, mark))
                self._counts_before[mark] = stored["count"]

    def _walk_to(self, block: int) -> Arrays:
        """Learn the counts before `block`, from the nearest earlier block whose are known."""
        known = max(number for number in self._counts_before if number <= block)
        for number in range(known, block):
            self._counts_before[number + 1] = self._block(number).counts[-1].copy()
        return {"count": self._counts_before[block]}

    def _run_block(self, number: int) -> Lanes:
        weights = self._weights
        starts = (number * LANES + np.arange(LANES, dtype=np.float64)) * LANE_LENGTH
        guess = _largest_remainder(weights, starts - RUN_UP)
        before = _run_lanes(weights, starts - RUN_UP, guess, RUN_UP).counts
        before[0] = self._counts_before[number]
        sources, numbers, after = _run_lanes(weights, starts, before, LANE_LENGTH)
        while len(wrong := 1 + np.flatnonzero((before[1:] != after[:-1]).any(axis=1))):
            before[wrong] = after[wrong - 1]
            sources[:, wrong], numbers[:, wrong], after[wrong] = _run_lanes(
                weights, starts[wrong], before[wrong], LANE_LENGTH
            )
        return Lanes(sources, numbers, after)


def _largest_remainder(weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Each total shared out in whole samples, as [total, source]."""
    counts, remainders = np.divmod(np.outer(totals, weights), 1)
    ranks = (-remainders).argsort(axis=1, kind="stable").argsort(axis=1)
    return counts + (ranks < (totals - counts.sum(axis=1))[:, None])


def _run_lanes(weights: np.ndarray, starts: np.ndarray, before: np.ndarray, length: int) -> Lanes:
    """Apply the rule in every lane at once. Counts are float64, as the rule's arithmetic is."""
    counts, lags = before.copy(), np.empty_like(before)
    flat_counts, rows = counts.reshape(-1), np.arange(len(starts)) * len(weights)
    positions = np.maximum(np.add.outer(np.arange(length), starts), 1)[:, :, None]
    sources = np.empty((length, len(starts)), np.int32)
    numbers = np.empty((length, len(starts)), np.int64)
    for place in range(length):
        np.multiply(positions[place], weights, out=lags)
        lags -= counts
        sources[place] = chosen = lags.argmax(axis=1)
        chosen += rows
        numbers[place] = given = flat_counts[chosen]
        flat_counts[chosen] = given + 1
    return Lanes(sources, numbers, counts)
