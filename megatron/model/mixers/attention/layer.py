"""The attention branch of a block: projections, QK norms, rotation and the key/value cache."""

import copy

import torch
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.config import ModelConfig
from megatron.model.context import Context
from megatron.model.context_parallel.ulysses import ulysses_group_of
from megatron.model.dropout import fold
from megatron.model.mixers.attention.core import AttentionCore
from megatron.model.norms import AllHeadsNorm, Norm
from megatron.model.positions import Rotary
from megatron.mpu import Axis, ColumnParallelLinear, Mesh, Piece, RowParallelLinear, TensorParallel


class Attention(nn.Module):
    """The global rows of `query_key_value` are all query heads, all key heads, all value heads."""

    def __init__(
        self,
        config: ModelConfig,
        layer: int,
        seed: int,
        parallel: TensorParallel,
        mesh: Mesh,
        seq_length: int | None = None,
    ) -> None:
        super().__init__()
        axis, width, hidden = parallel.axis, config.head_width, config.hidden_size
        heads, kv_heads = config.num_attention_heads, config.kv_heads
        own = axis.share(heads)
        # With more tensor ranks than key/value heads, several ranks hold the same one.
        first_kv = own.start * kv_heads // heads
        own_kv = range(first_kv, first_kv + max(kv_heads // axis.size, 1))

        def rows(first_head: int, held: range) -> range:
            return range((first_head + held.start) * width, (first_head + held.stop) * width)

        pieces = [
            Piece(rows(0, own)),
            Piece(rows(heads, own_kv), mesh.kv_copies, partial=True),
            Piece(rows(heads + kv_heads, own_kv), mesh.kv_copies, partial=True),
        ]
        self.head_counts = (len(own), len(own_kv), len(own_kv))
        self.query_key_value = ColumnParallelLinear(
            hidden, (heads + 2 * kv_heads) * width, parallel, config.qkv_bias, pieces
        )
        self.qk_layernorm = AllHeadsNorm(config, axis) if config.use_qk_layernorm else None
        self.query_norm = _head_norm(config, axis)
        self.key_norm = _head_norm(config, axis)
        self.rotary = Rotary()
        # As a view, the value keeps the unrotated queries and keys for the backward pass, which
        # only their norms need. A copy is cheap where heads are grouped.
        normed = config.use_qk_layernorm or config.use_qk_head_norm
        self.copies_value = len(own_kv) < len(own) and not normed
        self.core = self.cut_core = AttentionCore(config, layer, seed, own, seq_length=seq_length)
        # Rows that are cut over the context ranks leave this one a share of its heads.
        share = ulysses_group_of(config, axis.size, mesh.context).share(len(own))
        self.cut_heads = slice(share.start, share.stop)
        if len(share) < len(own):
            cut = own[self.cut_heads]
            self.cut_core = AttentionCore(config, layer, seed, cut, seq_length=seq_length)
        self.dense = RowParallelLinear(
            heads * width, hidden, parallel, config.use_bias_in_attn_linear
        )
        self.dropout_seed = fold(fold(seed, layer), axis.rank) if config.attention_dropout else None
        self.use_cache = False
        self.layer_past: KeyValueCache | None = None

    def prepare(self, context: Context) -> Context:
        """The context for `forward`. Call this before each pass, outside any compiled graph."""
        if self.training and self.dropout_seed is not None:
            # Fused attention kernels draw their masks from the device's generator.
            seed, rank = fold(self.dropout_seed, context.first_sample), context.cut_over.rank
            backend_of(context.tokens.device.type).seed(fold(seed, rank) if rank else seed)
        assert context.plans is not None
        core = self.core if context.exchange is None else self.cut_core
        own = copy.copy(context)
        own.plan = core.prepare(context.plans)
        return own

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.dense(self.features(x, context))

    def features(self, x: Tensor, context: Context) -> Tensor:
        """This rank's inputs to `dense`."""
        fused = self.query_key_value(x).view(*context.tokens.shape, sum(self.head_counts), -1)
        query, key, value = fused.split(self.head_counts, dim=2)
        if self.qk_layernorm is not None:
            query, key = self.qk_layernorm(query), self.qk_layernorm(key)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if context.rotary is not None:
            query, key = self.rotary(query, *context.rotary), self.rotary(key, *context.rotary)
            if self.training and self.copies_value and context.exchange is None:
                value = value.contiguous()
        if self.use_cache:
            key, value = self._through_cache(key, value, context)
        core, table, exchange = self.core, context.bias_table, context.exchange
        if exchange is not None:
            core, table = self.cut_core, None if table is None else table[:, self.cut_heads]
            query, key, value = exchange.to_heads(query, key, value)
        mixed = core(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            plan=context.plan,
            query_positions=context.positions if context.continues else None,
            bias_table=table,
        ).transpose(1, 2)
        if exchange is not None:
            mixed = exchange.to_tokens(mixed)
        return mixed.reshape(context.tokens.numel(), -1)

    def _through_cache(self, key: Tensor, value: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if not context.continues:
            self.layer_past = KeyValueCache(key, value)
            return key, value
        if self.layer_past is None:
            raise RuntimeError("tokens were given positions, but the key/value cache is empty")
        return self.layer_past.extend(key, value, context.positions)


class KeyValueCache:
    """[batch, position, heads, width] keys and values.

    A token's slot is its position. So a right-padded prompt needs no mask: each pad is overwritten
    before a query can see it.
    """

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.length = key.shape[1]
        self.slots = torch.stack([key, value])

    def extend(self, key: Tensor, value: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        self.length += key.shape[1]
        if self.length > self.slots.shape[2]:
            room = max(self.length // 2, key.shape[1])
            self.slots = nn.functional.pad(self.slots, (0, 0, 0, 0, 0, room))
        rows = torch.arange(len(key), device=key.device).unsqueeze(1)
        self.slots[:, rows, positions] = torch.stack([key, value])
        return self.slots[0, :, : self.length], self.slots[1, :, : self.length]


def _head_norm(config: ModelConfig, axis: Axis) -> Norm | None:
    if not config.use_qk_head_norm:
        return None
    norm = Norm(config, config.head_width, axis)
    norm.sum_gradients_over_tensor_ranks()
    return norm
