"""The zigzag split: which tokens of a row each context rank holds.

The row is cut into chunks, assigned in zigzag order: to ranks 0, 1, 2, 2, 1, 0, 0, 1 and so on.
So each rank's queries see as many keys under the causal mask, and nearly so inside documents.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import Indices, to_device
from megatron.mpu import Axis

ZIGZAG_CHUNK = 128
"""One tile of the attention kernels. Chunks are shorter if the length needs it."""


def held_places(length: int, ranks: int) -> Indices:
    """The [ranks, length / ranks] indices in the row of each rank's tokens, in order."""
    if length % ranks:
        raise ValueError(f"{ranks} context ranks cannot share a row of {length} tokens")
    chunk = max(math.gcd(length // ranks, 2 * ZIGZAG_CHUNK) // 2, 1)
    turn = np.arange(length) // chunk % (2 * ranks)
    holder = np.minimum(turn, 2 * ranks - 1 - turn)
    return np.argsort(holder, kind="stable").reshape(ranks, -1)


def own_places(length: int, axis: Axis, device: torch.device) -> Tensor:
    if axis.size == 1:
        return torch.arange(length, device=device)
    return _places_on_device(length, axis.rank, axis.size, device)


def zigzag_split(rows: Tensor, axis: Axis) -> Tensor:
    """This rank's tokens of [..., length] `rows`."""
    if axis.size == 1:
        return rows
    return rows.index_select(-1, own_places(rows.shape[-1], axis, rows.device))


@functools.lru_cache(maxsize=2)
def _places_on_device(length: int, rank: int, ranks: int, device: torch.device) -> Tensor:
    return to_device(held_places(length, ranks)[rank], device)
