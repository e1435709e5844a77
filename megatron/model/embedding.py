"""Token embeddings, and learned, sinusoidal and rotary position embeddings."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.backends.host_to_device import to_device
from megatron.config import ModelConfig
from megatron.config.model.attention import RotarySettings
from megatron.config.model.attention_types import RopeScaling
from megatron.fused_kernels import rotate
from megatron.model.context import Context, Layer
from megatron.model.context_parallel import zigzag_split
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
        if config.embedding_scale != 1:
            x = x * config.embedding_scale
        if config.pos_emb in ("learned", "sinusoidal"):
            positions = self.parallel.own_tokens(context.positions.expand_as(tokens).flatten())
            x = x + self._position_vectors(positions).to(x.dtype)
        if context.dropout_keys is None:
            return x
        return self.dropout(x, context.dropout_keys[:, -1], 0, config.hidden_dropout)

    def _position_vectors(self, positions: Tensor) -> Tensor:
        config = self.config
        if config.pos_emb == "learned":
            vectors = self.position_embeddings(positions)
        else:
            length, width = config.max_position_embeddings, config.hidden_size
            cos, sin = angle_tables(length, width, _SINUSOID_BASE, None, positions.device)
            vectors = torch.cat([sin[positions], cos[positions]], dim=-1)
        return vectors if config.position_scale == 1 else vectors * config.position_scale


@functools.lru_cache(maxsize=16)
def angle_tables(
    length: int, width: int, base: float, scaling: RopeScaling | None, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The [length, width / 2] tables of cosines and sines.

    Under `longrope` they begin with as many more rows as the original context has, for short texts.
    They are not buffers, so that no cast reaches them: late positions need all of fp32.
    """
    with torch.inference_mode(False):
        frequencies = base ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
        positions = torch.arange(length, dtype=torch.float64)
        angles = torch.outer(positions, _scaled(frequencies, base, scaling))
        if scaling and scaling.rope_type == "longrope":
            first = torch.arange(scaling.original_max_position_embeddings, dtype=torch.float64)
            short = frequencies / frequencies.new_tensor(scaling.short_factor)
            angles = torch.cat([torch.outer(first, short), angles])
        amplitude = scaling.amplitude if scaling else 1.0
        cos, sin = (x.mul_(amplitude).float().to(device) for x in (angles.cos(), angles.sin()))
        return cos, sin


def _scaled(frequencies: Tensor, base: float, scaling: RopeScaling | None) -> Tensor:
    if scaling is None:
        return frequencies
    turns = frequencies * scaling.original_max_position_embeddings / (2 * math.pi)
    match scaling.rope_type:
        case "linear":
            return frequencies / scaling.factor
        case "longrope":
            return frequencies / frequencies.new_tensor(scaling.long_factor)
        case "llama3":
            low, high = scaling.low_freq_factor, scaling.high_freq_factor
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        case "yarn":
            kept = 1 - _yarn_ramp(len(frequencies), base, scaling)
    return frequencies * (kept + (1 - kept) / scaling.factor)


def _yarn_ramp(pairs: int, base: float, scaling: RopeScaling) -> Tensor:
    """0 for the pairs of channels that turn at least `beta_fast` times, to 1 at `beta_slow`."""
    most_turns = scaling.original_max_position_embeddings / (2 * math.pi)
    betas = (scaling.beta_fast, scaling.beta_slow)
    first, last = (pairs * math.log(most_turns / turns, base) for turns in betas)
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)  # YaRN's own bound counts channels.
    return ((torch.arange(pairs, dtype=torch.float64) - first) / (last - first or 1e-3)).clamp(0, 1)


class Rotary(nn.Module):
    """A rotary position embedding of up to `length` positions, on [batch, length, heads, width]."""

    def __init__(self, settings: RotarySettings | None, length: int) -> None:
        super().__init__()
        self.settings = settings
        self.length = length
        self.fused = False

    def angles(self, context: Context) -> tuple[Tensor, Tensor] | None:
        """The `cos` and `sin` for `forward`, or None if nothing rotates."""
        return self.settings and context.shared(_token_angles, self.settings, self.length)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rotate(x, cos, sin, self.fused)

    def in_few_calls(self, query: Tensor, key: Tensor, context: Context) -> Sequence[Tensor]:
        """Rotate both in five kernels, since a decoding step's time goes into launching them."""
        cos, sin = context.shared(_whole_width_angles, self.settings, self.length)
        both = torch.cat([query, key], 2)
        part = both[..., : cos.shape[-1]]
        part.copy_(torch.addcmul(part * cos, part.roll(cos.shape[-1] // 2, -1), sin))
        return both.split_with_sizes([query.shape[2], key.shape[2]], 2)


def _whole_width_angles(
    context: Context, rotary: RotarySettings, length: int
) -> tuple[Tensor, Tensor]:
    cos, sin = context.shared(_token_angles, rotary, length)
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def _token_angles(context: Context, rotary: RotarySettings, length: int) -> tuple[Tensor, Tensor]:
    cos, sin = angle_tables(length, *rotary, context.tokens.device)
    rows = context.positions
    if rotary.scaling and rotary.scaling.rope_type == "longrope":
        original = rotary.scaling.original_max_position_embeddings
        rows = rows + original * (_text_lengths(context) > original)
    return cos[rows, None], sin[rows, None]


def _text_lengths(context: Context) -> Tensor:
    """The length of each token's text: its document, or else its row so far."""
    if context.continues:
        return context.positions + 1
    if context.documents is None:
        return context.lengths[:, None]
    shared = context.shared_prefixes
    is_first = (shared.documents if shared else context.documents) == 0
    is_first[:, 0] = True
    numbers = is_first.cumsum().reshape(is_first.shape)
    lengths = to_device(np.bincount(numbers.ravel())[numbers], context.tokens.device)
    return lengths[:, shared.compact] if shared else zigzag_split(lengths, context.context_axis)
