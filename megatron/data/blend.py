"""Which source each position of a blend reads, by GPT-NeoX's greedy rule.

Position p goes to the source with the largest `weight * max(p, 1) - samples given so far`.
That is sequential, but it soon forgets a wrong state. So a block of positions is cut into lanes
that run side by side from guessed counts. A lane whose guess is not what the lane before it ended
with runs again. Once every boundary agrees, the result is exactly the sequential one.
"""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from megatron.data.cache import ArrayCache, Arrays

LANES = 1024
LANE_LENGTH = 1024
WARMUP = 128  # positions before a lane's start, in which most wrong guesses correct themselves


class Lanes(NamedTuple):
    """The source and its sample number at each [position, lane]; final counts [lane, source]."""

    sources: np.ndarray
    numbers: np.ndarray
    counts: np.ndarray


class Blend:
    """An endless interleaving of sources, whose weights sum to 1."""

    def __init__(self, weights: Sequence[float], cache: ArrayCache) -> None:
        self._weights = np.array(weights, np.float64)
        self._cache = cache
        self._block_counts: list[np.ndarray] = []
        self._block = lru_cache(maxsize=2)(self._run_block)

    def locate(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each position's source, and how many samples that source gave before it."""
        if len(self._weights) == 1:
            return np.zeros_like(positions), positions
        blocks, within = np.divmod(positions, LANES * LANE_LENGTH)
        lanes, places = np.divmod(within, LANE_LENGTH)
        sources, numbers = np.empty_like(positions), np.empty_like(positions)
        for number in np.unique(blocks).tolist():
            block, here = self._block(number), blocks == number
            sources[here] = block.sources[places[here], lanes[here]]
            numbers[here] = block.numbers[places[here], lanes[here]]
        return sources, numbers

    def counts_before(self, position: int) -> np.ndarray:
        """The number of samples from each source. Cached, so that a resume need not replay them."""
        if len(self._weights) == 1 or position == 0:
            return np.full(len(self._weights), position)
        inputs = [self._weights.tolist(), position]
        counts = self._cache.get("blend", inputs, partial(self._count, position))["count"]
        return counts.astype(np.int64)

    def _count(self, position: int) -> Arrays:
        number, last = divmod(position - 1, LANES * LANE_LENGTH)
        before = self._counts_at_block(number)
        sources = self._block(number).sources.T.ravel()[: last + 1]
        return {"count": before + np.bincount(sources, minlength=len(before))}

    def _counts_at_block(self, number: int) -> np.ndarray:
        for block in range(len(self._block_counts), number + 1):
            self._block_counts.append(self.counts_before(block * LANES * LANE_LENGTH))
        return self._block_counts[number]

    def _run_block(self, number: int) -> Lanes:
        weights, known = self._weights, self._counts_at_block(number)
        starts = (number * LANES + np.arange(LANES, dtype=np.float64)) * LANE_LENGTH
        guess = _largest_remainder(weights, starts - WARMUP)
        before = _run_lanes(weights, starts - WARMUP, guess, WARMUP).counts
        before[0] = known
        sources, numbers, after = _run_lanes(weights, starts, before, LANE_LENGTH)
        while len(wrong := 1 + np.flatnonzero((before[1:] != after[:-1]).any(axis=1))):
            before[wrong] = after[wrong - 1]
            sources[:, wrong], numbers[:, wrong], after[wrong] = _run_lanes(
                weights, starts[wrong], before[wrong], LANE_LENGTH
            )
        return Lanes(sources, numbers, after)


def _largest_remainder(weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """Each total divided into whole samples by weight, as [total, source]."""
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
