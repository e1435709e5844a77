"""Dividing the blocks of a model that is too large for one device. This is arithmetic only."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from megatron.errors import UserError

COMFORTABLE = 0.8
"""The share of a device's free memory for weights. Activations and caches need the rest."""
GIB = 2**30


class Weights(NamedTuple):
    """The bytes of a model's weights."""

    embedding: int
    blocks: Sequence[int]
    head: int
    tied: int = 0
    """The embedding's bytes that a tied head on another device needs a copy of."""


class DeviceMap(NamedTuple):
    """An assignment of blocks to devices."""

    fullness: float
    """The share of its free memory that the fullest device gives."""
    blocks: tuple[int, ...]
    """Each device's number of blocks. The first also has the embedding, and the last the head."""


def place(weights: Weights, choices: Iterable[Sequence[float]]) -> DeviceMap:
    """Pick the first choice with room to spare, else the roomiest. Each lists free bytes."""
    best = DeviceMap(math.inf, ())
    for free in choices:
        best = min(best, evenest(weights, free))
        if best.fullness <= COMFORTABLE:
            break
    if best.fullness > 1:
        total = weights.embedding + sum(weights.blocks) + weights.head
        raise UserError(
            f"the model's weights ({total / GIB:,.3g} GiB) do not fit into the devices' free "
            "memory. Use precision: bf16, more devices, a larger inference_memory_gib, "
            "or device: cpu."
        )
    return best


def evenest(weights: Weights, free: Sequence[float]) -> DeviceMap:
    """Give each device one or more consecutive blocks, minimising the fullest one's share."""
    totals = list(accumulate(weights.blocks, initial=0))
    extras = [weights.embedding, *[0] * (len(free) - 1)]
    extras[-1] += weights.head + (weights.tied if len(free) > 1 else 0)
    best = {0: DeviceMap(0.0, ())}  # by how many blocks the devices so far hold
    for extra, room in zip(extras, free, strict=True):
        following: dict[int, DeviceMap] = {}
        for start, before in best.items():
            for stop in range(start + 1, len(totals)):
                share = (totals[stop] - totals[start] + extra) / room if room else math.inf
                option = DeviceMap(max(before.fullness, share), (*before.blocks, stop - start))
                following[stop] = min(following.get(stop, option), option)
        best = following
    return best.get(len(weights.blocks), DeviceMap(math.inf, ()))


def stage_memory(free_by_rank: Sequence[float], stages: int) -> list[float]:
    """Each stage's free memory: the least among its ranks, as all replicas are split alike."""
    size = len(free_by_rank) // stages
    return [min(free_by_rank[first : first + size]) for first in range(0, len(free_by_rank), size)]
