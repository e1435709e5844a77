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
BLOCKS_PER_MARK = 16  # the counts at each mark are cached, so that a resume starts near its place


class Block(NamedTuple):
    """For each [place in a lane, lane], the source and its sample number; then the final counts."""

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
            self._reach(number)
            block, here = self._block(number), blocks == number
            sources[here] = block.sources[places[here], lanes[here]]
            numbers[here] = block.numbers[places[here], lanes[here]]
        return sources, numbers

    def _reach(self, block: int) -> None:
        """Learn the counts before `block`, going from mark to mark."""
        for mark in range(BLOCKS_PER_MARK, block + 1, BLOCKS_PER_MARK):
            if mark not in self._counts_before:
                inputs = [self._weights.tolist(), mark * LANES * LANE_LENGTH]
                stored = self._cache.get("blend", inputs, partial(self._walk_to, mark))
                self._counts_before[mark] = stored["count"]
        self._counts_before[block] = self._walk_to(block)["count"]

    def _walk_to(self, block: int) -> Arrays:
        known = max(number for number in self._counts_before if number <= block)
        for number in range(known, block - 1):
            self._counts_before[number + 1] = self._block(number).counts
        counts = self._counts_before[block] if known == block else self._block(block - 1).counts
        return {"count": counts}

    def _run_block(self, number: int) -> Block:
        starts = (number * LANES + np.arange(LANES, dtype=np.float64)) * LANE_LENGTH
        before = _guess_counts(self._weights, starts)
        before[0] = self._counts_before[number]
        sources, numbers, after = _run_lanes(self._weights, starts, before)
        while len(wrong := 1 + np.flatnonzero((before[1:] != after[:-1]).any(axis=1))):
            before[wrong] = after[wrong - 1]
            sources[:, wrong], numbers[:, wrong], after[wrong] = _run_lanes(
                self._weights, starts[wrong], before[wrong]
            )
        return Block(sources, numbers, after[-1].copy())


def _guess_counts(weights: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Share out each position's samples by largest remainder."""
    counts, remainders = np.divmod(np.outer(positions, weights), 1)
    ranks = (-remainders).argsort(axis=1, kind="stable").argsort(axis=1)
    return counts + (ranks < (positions - counts.sum(axis=1))[:, None])


def _run_lanes(weights: np.ndarray, starts: np.ndarray, before: np.ndarray) -> Block:
    """Apply the rule to every lane at once. Counts are float64, as the rule's arithmetic is."""
    counts = before.copy()
    flat_counts, rows = counts.reshape(-1), np.arange(len(starts)) * len(weights)
    sources = np.empty((LANE_LENGTH, len(starts)), np.int32)
    numbers = np.empty((LANE_LENGTH, len(starts)), np.int64)
    lags = np.empty_like(counts)
    for place in range(LANE_LENGTH):
        np.multiply(np.maximum(starts + place, 1)[:, None], weights, out=lags)
        lags -= counts
        sources[place] = chosen = lags.argmax(axis=1)
        chosen += rows
        numbers[place] = given = flat_counts[chosen]
        flat_counts[chosen] = given + 1
    return Block(sources, numbers, counts)
