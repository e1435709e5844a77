"""Dropout whose mask is a hash of the seed, sample, position, layer and channel.

With no generator state, a mask is the same on every layout and device, compiled or not, on resume
and under activation checkpointing. The compiler fuses it into its neighbours.
"""

from typing import TypeVar

import torch
from torch import Tensor

_Bits = TypeVar("_Bits", int, Tensor)
_WORD = 0xFFFFFFFF


def _scramble(x: _Bits) -> _Bits:
    """A bijection of 32-bit words. Its multipliers are below 2^31, so int64 never overflows."""
    x = ((x ^ _shifted(x, 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ _shifted(x, 15)) * 0x735A2D97) & _WORD
    return x ^ _shifted(x, 15)


def _shifted(word: _Bits, places: int) -> _Bits:
    """A logical right shift. Trainium computes int64 as int32, where `>>` copies the sign bit."""
    return (word >> places) & (_WORD >> places)


def fold(key: _Bits, value: _Bits | int) -> _Bits:
    """A new 32-bit key from a key and a counter."""
    return _scramble((_scramble(key) + value) & _WORD)


def token_keys(seed: int, samples: Tensor, places: Tensor, layers: int) -> Tensor:
    """Derive [tokens, layers, 2] keys: one for each token, layer and branch.

    `samples` and `places` broadcast to [rows, length].
    """
    keys = fold(fold(torch.full((), seed, device=places.device), samples), places)
    for count in (layers, 2):
        keys = fold(keys.unsqueeze(-1), torch.arange(count, device=places.device))
    return keys.flatten(0, 1)


def random_words(keys: Tensor, channels: int) -> Tensor:
    """[tokens, channels] uniform 32-bit words, from [tokens] keys."""
    # One round only: the compiler's time doubles with every shift that it inlines.
    return _scramble((keys[:, None] + torch.arange(channels, device=keys.device)) & _WORD)


def dropout(x: Tensor, keys: Tensor | None, branch: int, probability: float) -> Tensor:
    """Drop channels of [tokens, channels] `x`, given a layer's [tokens, 2] keys, or none."""
    if keys is None or not probability:
        return x
    kept = _shifted(random_words(keys[:, branch], x.shape[1]), 1) >= int(probability * 2**31)
    return torch.where(kept, x / (1 - probability), 0)
