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


def token_keys(seed: int, first_sample: int, tokens: Tensor) -> Tensor:
    """One key for each token of [batch, length] `tokens`, flattened."""
    batch, length = tokens.shape
    samples = torch.arange(first_sample, first_sample + batch, device=tokens.device)
    sample_keys = fold(torch.full_like(samples, seed), samples)
    return fold(sample_keys.unsqueeze(1), torch.arange(length, device=tokens.device)).flatten()


def dropout(x: Tensor, keys: Tensor | None, site: int, probability: float) -> Tensor:
    """Drop channels of [tokens, channels] `x`. No keys means no dropout."""
    if keys is None:
        return x
    bits = fold(fold(keys, site).unsqueeze(1), torch.arange(x.shape[1], device=x.device))
    return torch.where(bits >= int(probability * 2**32), x / (1 - probability), 0)
