"""The `attention` mixer: projections, QK norms, rotation and the output gate."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.model.attention import AttentionSettings
from megatron.model.branch import LayerArgs
from megatron.model.context import Context
from megatron.model.mixers.attention.base import SoftmaxAttention
from megatron.model.norms import AllHeadsNorm, Norm
from megatron.mpu import Axis, ColumnParallelLinear, Piece, RowParallelLinear, TensorParallel


class Attention(SoftmaxAttention):
    """Causal softmax attention, with grouped heads.

    The global rows of `query_key_value` are all query heads, all key heads, all value heads. With
    the output gate, each query head is followed by its gate.
    """

    def __init__(self, args: LayerArgs, settings: AttentionSettings) -> None:
        super().__init__(args, settings)
        config, parallel, copies = args.config, args.parallel, args.mesh.kv_copies
        axis, width, hidden = parallel.axis, settings.width, config.hidden_size
        heads, kv_heads, own = settings.heads, settings.kv_heads, self.own_heads
        # With more tensor ranks than key/value heads, several ranks hold the same one.
        first_kv = own.start * kv_heads // heads
        own_kv = range(first_kv, first_kv + max(kv_heads // axis.size, 1))

        def rows(first_head: int, held: range, size: int = width) -> range:
            return range((first_head + held.start) * size, (first_head + held.stop) * size)

        self.is_gated, self.clip = config.use_attention_output_gate, config.clip_qkv
        parts = 1 + self.is_gated
        pieces = [
            Piece(rows(0, own, parts * width)),
            Piece(rows(parts * heads, own_kv), copies, partial=True),
            Piece(rows(parts * heads + kv_heads, own_kv), copies, partial=True),
        ]
        self.head_counts = (parts * len(own), len(own_kv), len(own_kv))
        self.query_key_value = ColumnParallelLinear(
            hidden, (parts * heads + 2 * kv_heads) * width, parallel, config.qkv_bias, pieces
        )
        self.qk_layernorm = AllHeadsNorm(config, axis) if config.use_qk_layernorm else None
        self.query_norm = _qk_norm(config, axis, heads, Piece(rows(0, own)))
        self.key_norm = _qk_norm(config, axis, kv_heads, Piece(rows(0, own_kv), copies, True))
        # As a view, the value keeps the unrotated queries and keys for the backward pass, which
        # only their norms and the gate need. A copy is cheap where heads are grouped.
        self.copies_value = len(own_kv) < len(own) and not (config.has_qk_norm or self.is_gated)
        self.dense = RowParallelLinear(
            heads * width, hidden, parallel, config.use_bias_in_attn_linear
        )

    def clipped_rows(self) -> dict[nn.Module, tuple[Tensor, Tensor]]:
        heads, kv_heads, width, *_ = self.settings
        of_keys = 0.5 if kv_heads == heads else 0  # A key that several heads share stays as it is.
        queries = self.rows_by_head((width, 1 - of_keys), (width * self.is_gated, 0))
        keys, values = (self.rows_by_head((width, power)) for power in (of_keys, 0))
        row_heads, powers = (
            torch.cat([query, key[: kv_heads * width], value[: kv_heads * width]])
            for query, key, value in zip(queries, keys, values, strict=True)
        )
        return {self.query_key_value: (row_heads, powers)}

    def features(self, x: Tensor, context: Context) -> Tensor:
        angles, ulysses = context.prepared.angles, context.prepared.ulysses
        fused = self.query_key_value(x).view(*context.tokens.shape, sum(self.head_counts), -1)
        query, key, value = fused.split(self.head_counts, dim=2)
        if self.is_gated:
            query, gate = query.unflatten(2, (-1, 2)).unbind(3)
        if self.qk_layernorm is not None:
            query, key = self.qk_layernorm(query), self.qk_layernorm(key)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if self.clip:
            query, key, value = (part.clamp(-self.clip, self.clip) for part in (query, key, value))
        if angles is not None and context.continues:
            query, key = self.rotary.in_few_calls(query, key, context)
        elif angles is not None:
            query, key = self.rotary(query, *angles), self.rotary(key, *angles)
            if self.training and self.copies_value and ulysses is None:
                value = value.contiguous()
        if context.state is not None:
            key, value = context.state.extend(context, key, value)
        mixed = self.attend(query, key, value, context)
        if self.is_gated:
            mixed = mixed * gate.sigmoid()
        return mixed.reshape(context.tokens.numel(), -1)


class ProjectionNorm(Norm):
    """A norm over all heads of [..., heads, width], of whose channels this rank has `own`."""

    def __init__(self, config: ModelConfig, axis: Axis, heads: int, own: Piece) -> None:
        super().__init__(config, heads * config.head_width, axis)
        for name, spec in list(self.param_specs.items()):
            self.declare(name, replace(spec, pieces=(own,)))

    def forward(self, x: Tensor) -> Tensor:
        if self.axis.size == 1:
            return super().forward(x.flatten(-2)).view(x.shape)
        y = x.flatten(-2).float()
        if self.kind != "rmsnorm":
            y = y - self._mean(y)
        y = y * torch.rsqrt(self._mean(y.square()) + self.epsilon)
        y = y if (gain := self.gain) is None else y * gain
        return (y if self.bias is None else y + self.bias).to(x.dtype).view(x.shape)

    def _mean(self, x: Tensor) -> Tensor:
        # Every head is on equally many ranks, so repeated key heads leave the mean as it is.
        parallel = TensorParallel(self.axis)
        return parallel.enter(parallel.leave(x.mean(-1, keepdim=True))) / self.axis.size


def _qk_norm(config: ModelConfig, axis: Axis, heads: int, own: Piece) -> Norm | None:
    if config.use_qk_projection_norm:
        return ProjectionNorm(config, axis, heads, own)
    if not config.use_qk_head_norm:
        return None
    norm = Norm(config, config.head_width, axis)
    norm.sum_gradients_over_tensor_ranks()
    return norm
