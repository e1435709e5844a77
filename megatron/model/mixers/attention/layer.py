"""The attention branch of a block: projections, QK norms, rotation and the key/value cache."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.config import ModelConfig
from megatron.model.branch import LayerArgs, Mixer
from megatron.model.context import Context
from megatron.model.context_parallel import Ulysses, ulysses_group_of
from megatron.model.dropout import fold
from megatron.model.embedding import Rotary
from megatron.model.mixers.attention.core import AttentionCore
from megatron.model.mixers.attention.masked import (
    MaskMetadata,
    MaskMetadataCache,
    Queries,
    masks_without_documents,
)
from megatron.model.norms import AllHeadsNorm, Norm
from megatron.mpu import Axis, ColumnParallelLinear, Piece, RowParallelLinear


class AttentionInputs(NamedTuple):
    """What `Attention.prepare` returns."""

    angles: tuple[Tensor, Tensor] | None
    ulysses: Ulysses | None
    metadata: MaskMetadata

    def dynamic_dims(self) -> Iterator[tuple[Tensor | None, int]]:
        """The dimensions that grow with the row."""
        queries, tiles = self.metadata.queries, self.metadata.flex_tiles
        yield from ((x, 1) for x in (*(self.angles or ()), queries.starts))
        yield from (
            (x, 0) for x in (queries.places, *(self.ulysses.orders if self.ulysses else ()))
        )
        for x in tiles.lists.values() if tiles else ():
            yield from ((x, side) for side in range(2, x.ndim))


class Attention(Mixer):
    """Causal softmax attention, with grouped heads.

    The global rows of `query_key_value` are all query heads, all key heads, all value heads.
    """

    def __init__(self, args: LayerArgs) -> None:
        super().__init__(args)
        config, parallel, mesh = args.config, args.parallel, args.mesh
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
        self.rotary = Rotary(config)
        # As a view, the value keeps the unrotated queries and keys for the backward pass, which
        # only their norms need. A copy is cheap where heads are grouped.
        normed = config.use_qk_layernorm or config.use_qk_head_norm
        self.copies_value = len(own_kv) < len(own) and not normed
        core = partial(AttentionCore, config, args.index, args.seed, seq_length=args.seq_length)
        self.core = self.ulysses_core = core(own)
        # Under context parallelism, this rank attends with only a share of its heads.
        self.ulysses_group = ulysses_group_of(config, axis.size, mesh.context)
        share = self.ulysses_group.share(len(own))
        self.ulysses_heads = slice(share.start, share.stop)
        if len(share) < len(own):
            self.ulysses_core = core(own[self.ulysses_heads])
        self.dense = RowParallelLinear(
            heads * width, hidden, parallel, config.use_bias_in_attn_linear
        )
        seed = fold(fold(args.seed, args.index), axis.rank)
        self.dropout_seed = seed if config.attention_dropout else None

    @property
    def output_layer(self) -> RowParallelLinear:
        return self.dense

    def new_state(self) -> "KeyValueCache":
        return KeyValueCache()

    def prepare(self, context: Context) -> AttentionInputs:
        if context.continues and context.state is None:
            raise RuntimeError("tokens were given positions, but the key/value cache is empty")
        if self.training and self.dropout_seed is not None:
            # Fused attention kernels draw their masks from the device's generator.
            seed, rank = fold(self.dropout_seed, context.first_sample), context.context_axis.rank
            backend_of(context.tokens.device.type).seed(fold(seed, rank) if rank else seed)
        ulysses, masks = context.shared(_ulysses_and_masks, self.ulysses_group)
        core = self.core if ulysses is None else self.ulysses_core
        return AttentionInputs(self.rotary.angles(context), ulysses, core.prepare(masks))

    def features(self, x: Tensor, context: Context) -> Tensor:
        angles, ulysses, metadata = context.prepared
        fused = self.query_key_value(x).view(*context.tokens.shape, sum(self.head_counts), -1)
        query, key, value = fused.split(self.head_counts, dim=2)
        if self.qk_layernorm is not None:
            query, key = self.qk_layernorm(query), self.qk_layernorm(key)
        if self.query_norm is not None and self.key_norm is not None:
            query, key = self.query_norm(query), self.key_norm(key)
        if angles is not None:
            query, key = self.rotary(query, *angles), self.rotary(key, *angles)
            if self.training and self.copies_value and ulysses is None:
                value = value.contiguous()
        if context.state is not None:
            key, value = context.state.extend(key, value, context.positions)
        core, table = self.core, context.bias_table
        if ulysses is not None:
            core, table = self.ulysses_core, None if table is None else table[:, self.ulysses_heads]
            query, key, value = ulysses.to_heads(query, key, value)
        mixed = core(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            metadata=metadata,
            query_positions=context.positions if context.continues else None,
            bias_table=table,
        ).transpose(1, 2)
        if ulysses is not None:
            mixed = ulysses.to_tokens(mixed)
        return mixed.reshape(context.tokens.numel(), -1)


class KeyValueCache:
    """Attention's decoding state: [batch, position, heads, width] keys and values.

    A token's slot is its position, so the causal mask hides the slots that hold a prompt's padding.
    """

    slots: Tensor

    def __init__(self) -> None:
        self.length = 0

    def extend(self, key: Tensor, value: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Store the new tokens' keys and values, and return those of all tokens."""
        if not self.length:
            self.length, self.slots = key.shape[1], torch.stack([key, value])
            return key, value
        self.length += key.shape[1]
        if self.length > self.slots.shape[2]:
            room = max(self.length // 2, key.shape[1])
            self.slots = nn.functional.pad(self.slots, (0, 0, 0, 0, 0, room))
        rows = torch.arange(len(key), device=key.device).unsqueeze(1)
        self.slots[:, rows, positions] = torch.stack([key, value])
        return self.slots[0, :, : self.length], self.slots[1, :, : self.length]


def _ulysses_and_masks(context: Context, group: Axis) -> tuple[Ulysses | None, MaskMetadataCache]:
    axis, length, device = context.context_axis, context.row_length, context.tokens.device
    ulysses = Ulysses(axis, group, length, device) if axis.size > 1 else None
    places = ulysses.query_places if ulysses else None
    if context.documents is None:
        return ulysses, masks_without_documents(length, device, places)
    return ulysses, MaskMetadataCache(Queries(length, device, places, context.documents))


def _head_norm(config: ModelConfig, axis: Axis) -> Norm | None:
    if not config.use_qk_head_norm:
        return None
    norm = Norm(config, config.head_width, axis)
    norm.sum_gradients_over_tensor_ranks()
    return norm
