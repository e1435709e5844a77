"""Dropout whose mask is a hash of the seed, sample, position, layer and channel.

It has no generator state, so a mask is the same on every layout and device, compiled or not, on
resume and on recomputation. The compiler fuses it into its neighbours.
"""

from typing import TypeVar

import torch
from torch import Tensor

_Bits = TypeVar("_Bits", int, Tensor)
_WORD = 0xFFFFFFFF


def _scramble(x: _Bits) -> _Bits:
    """A bijection of 32-bit words. Its multipliers are below 2^31, so int64 never overflows."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)


def fold(key: _Bits, value: _Bits | int) -> _Bits:
    """A new 32-bit key from a key and a counter."""
    return _scramble((_scramble(key) + value) & _WORD)


def token_keys(seed: int, first_sample: int, tokens: Tensor, layers: int) -> Tensor:
    """[tokens, layers, 2]: a key for each of [batch, length] `tokens` and each layer's branches."""
    keys = torch.full((), seed, device=tokens.device)
    batch, length = tokens.shape
    for start, count in [(first_sample, batch), (0, length), (0, layers), (0, 2)]:
        keys = fold(keys.unsqueeze(-1), torch.arange(start, start + count, device=tokens.device))
    return keys.flatten(0, 1)


def dropout(x: Tensor, keys: Tensor | None, branch: int, probability: float) -> Tensor:
    """Drop channels of [tokens, channels] `x`, given a layer's [tokens, 2] keys, or none."""
    if keys is None:
        return x
    # One round only: the compiler's time doubles with every shift that it inlines.
    counters = keys[:, branch, None] + torch.arange(x.shape[1], device=x.device)
    kept = _scramble(counters & _WORD) >= int(probability * 2**32)
    return torch.where(kept, x / (1 - probability), 0)
