"""Rotary and sinusoidal position tables."""

import functools
import math
from typing import Any

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.model.attention_types import RopeScaling
from megatron.fused_kernels import rotate
from megatron.model.context import Context


@functools.lru_cache(maxsize=16)
def angle_tables(
    length: int, width: int, base: float, scaling: RopeScaling | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The [length, width / 2] tables of cosines and sines.

    They are not buffers, so that no cast reaches them: late positions need all of fp32.
    """
    with torch.inference_mode(False):
        frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
        if scaling:
            frequencies = _llama3_frequencies(frequencies, scaling)
        angles = torch.outer(torch.arange(length, dtype=torch.float64), frequencies)
        return angles.cos().float().to(device), angles.sin().float().to(device)


def _llama3_frequencies(frequencies: Tensor, scaling: RopeScaling) -> Tensor:
    turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
    low, high = scaling.low_freq_factor, scaling.high_freq_factor
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    return frequencies * (kept + (1 - kept) / scaling.factor)


class Rotary(nn.Module):
    """The config's rotary position embedding, on [batch, length, heads, width] tensors."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.width = config.rotary_width
        base, scaling = config.rotary_emb_base, config.rope_scaling
        self.settings = (config.max_position_embeddings, self.width, base, scaling)
        self.fused = False

    def angles(self, context: Context) -> tuple[Tensor, Tensor] | None:
        """The `cos` and `sin` for `forward`, or None without `pos_emb: rotary`."""
        return context.shared(_token_angles, *self.settings) if self.width else None

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(x, cos, sin, self.fused)


def _token_angles(context: Context, *settings: Any) -> tuple[Tensor, Tensor]:
    cos, sin = angle_tables(*settings, context.tokens.device)
    return cos[context.positions, None], sin[context.positions, None]
