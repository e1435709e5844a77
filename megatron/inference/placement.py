"""How many blocks each device gets of a model that is too large for one. No device is touched."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from megatron.errors import UserError

COMFORTABLE = 0.8
"""Of a device's free memory. The rest is for activations and the key/value cache."""
GIB = 2**30


class Weights(NamedTuple):
    """Bytes."""

    embedding: int
    blocks: Sequence[int]
    head: int
    tied: int = 0
    """Of the embedding, what a head on another device needs a copy of."""


class DeviceMap(NamedTuple):
    fullness: float
    """The share of its free memory that the fullest device gives."""
    blocks: tuple[int, ...]
    """For each device. The first also has the embedding, and the last the head."""


def place(weights: Weights, choices: Iterable[Sequence[float]]) -> DeviceMap:
    """On the first choice with room to spare, else the roomiest. Each lists devices' free bytes."""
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
    """Each device gets a run of one block or more, and the fullest is as empty as can be."""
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
    """Every replica is cut alike, so a stage has what the poorest of its ranks has."""
    size = len(free_by_rank) // stages
    return [min(free_by_rank[first : first + size]) for first in range(0, len(free_by_rank), size)]
