"""Token embeddings, and learned, sinusoidal and rotary position embeddings."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.model.attention_types import RopeScaling
from megatron.fused_kernels import rotate
from megatron.model.context import Context, Layer
from megatron.model.dropout import dropout
from megatron.mpu import Axis, ParamSpec, ShardedModule, TensorParallel, VocabParallelEmbedding

_SINUSOID_BASE = 10000.0


class LearnedPositions(ShardedModule):
    """The table of `pos_emb: learned`."""

    weight: Tensor

    def __init__(self, config: ModelConfig, parallel: TensorParallel) -> None:
        super().__init__()
        self.offset = config.opt_pos_emb_offset
        shape = (config.max_position_embeddings + self.offset, config.hidden_size)
        spec = ParamSpec.replicated(
            shape, "input", parallel.axis, parallel.sequence, role="position"
        )
        self.declare("weight", spec)

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions + self.offset, self.weight)


class Embedding(Layer):
    """Word embeddings, any absolute position embeddings, and dropout."""

    def __init__(
        self, config: ModelConfig, vocab_size: int, parallel: TensorParallel, stages: Axis
    ) -> None:
        super().__init__()
        self.config = config
        self.parallel = parallel
        self.dropout = dropout
        self.word_embeddings = VocabParallelEmbedding(
            vocab_size, config.hidden_size, parallel, stages
        )
        if config.pos_emb == "learned":
            self.position_embeddings = LearnedPositions(config, parallel)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        config = self.config
        x = self.word_embeddings(tokens.flatten())
        if config.pos_emb in ("learned", "sinusoidal"):
            positions = self.parallel.own_tokens(context.positions.expand_as(tokens).flatten())
            x = x + self._position_vectors(positions).to(x.dtype)
        if context.dropout_keys is None:
            return x
        return self.dropout(x, context.dropout_keys[:, -1], 0, config.hidden_dropout)

    def _position_vectors(self, positions: Tensor) -> Tensor:
        config = self.config
        if config.pos_emb == "learned":
            return self.position_embeddings(positions)
        length, width = config.max_position_embeddings, config.hidden_size
        cos, sin = angle_tables(length, width, _SINUSOID_BASE, None, positions.device)
        return torch.cat([sin[positions], cos[positions]], dim=-1)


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
