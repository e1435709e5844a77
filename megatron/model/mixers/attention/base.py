"""What attention and latent attention share: everything between their projections."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.backends.host_to_device import to_device
from megatron.config.model.attention import AttentionSettings
from megatron.model.branch import LayerArgs, Mixer
from megatron.model.context import Context
from megatron.model.context_parallel import Ulysses, ulysses_group_of
from megatron.model.dropout import fold
from megatron.model.embedding import Rotary
from megatron.model.mixers.attention.cache import KeyValueCache
from megatron.model.mixers.attention.core import AttentionCore
from megatron.model.mixers.attention.masked import (
    MaskMetadata,
    MaskMetadataCache,
    Positions,
    Queries,
    masks_without_documents,
)
from megatron.mpu import Axis, ParamSpec, RowParallelLinear

_Tree = tuple[list[tuple[Tensor, Tensor, Positions | None]], Tensor]
"""A `PrefixTree` on the device."""


class AttentionInputs(NamedTuple):
    """What `SoftmaxAttention.prepare` returns."""

    angles: tuple[Tensor, Tensor] | None
    ulysses: Ulysses | None = None
    metadata: MaskMetadata | None = None
    """None with a `tree`, whose attention calls have other lengths than the row."""
    shared: tuple[Tensor, Tensor] | None = None
    """`expand` and `compact` of the context's `SharedPrefixes`."""
    cached: Positions | None = None
    tree: _Tree | None = None

    def dynamic_dims(self) -> Iterator[tuple[Tensor | None, int]]:
        """The dimensions that grow with the row."""
        assert self.metadata is not None
        queries, tiles = self.metadata.queries, self.metadata.flex_tiles
        yield from ((x, 1) for x in (*(self.angles or ()), queries.starts))
        yield from (
            (x, 0) for x in (queries.places, *(self.ulysses.orders if self.ulysses else ()))
        )
        yield from ((x, 0) for x in self.shared or ())
        for x in tiles.lists.values() if tiles else ():
            yield from ((x, side) for side in range(2, x.ndim))


class SoftmaxAttention(Mixer):
    """Causal softmax attention. A subclass builds the projections, and calls `attend`."""

    dense: RowParallelLinear
    sinks: Tensor | None

    def __init__(self, args: LayerArgs, settings: AttentionSettings) -> None:
        super().__init__(args)
        config, axis = args.config, args.parallel.axis
        self.settings = settings
        self.own_heads = own = axis.share(settings.heads)
        self.rotary = Rotary(settings.rotary, config.max_position_embeddings)
        core = partial(
            AttentionCore,
            config,
            args.index,
            args.seed,
            seq_length=args.seq_length,
            settings=settings,
        )
        self.core = self.ulysses_core = core(own)
        # Under context parallelism, this rank attends with only a share of its heads.
        self.ulysses_group = ulysses_group_of(settings, axis.size, args.mesh.context)
        share = self.ulysses_group.share(len(own))
        self.ulysses_heads = slice(share.start, share.stop)
        if len(share) < len(own):
            self.ulysses_core = core(own[self.ulysses_heads])
        sinks = ParamSpec.split((settings.heads,), "zeros", axis)
        self.declare("sinks", sinks if config.use_attention_sinks else None)
        seed = fold(fold(args.seed, args.index), axis.rank)
        self.dropout_seed = seed if config.attention_dropout else None

    @property
    def output_layer(self) -> RowParallelLinear:
        return self.dense

    def clipped_rows(self) -> dict[nn.Module, tuple[Tensor, Tensor]]:
        """The linear layers that QK-clip rescales, with each global row's head and power.

        Multiplying each row by its head's factor to that power multiplies the head's logits by it.
        """
        raise NotImplementedError

    def rows_by_head(self, *runs: tuple[int, float]) -> tuple[Tensor, Tensor]:
        """`clipped_rows` of a matrix in which each head has these runs of (rows, power)."""
        powers = torch.tensor([float(power) for rows, power in runs for _ in range(rows)])
        heads = torch.arange(self.settings.heads)
        return heads.repeat_interleave(len(powers)), powers.repeat(len(heads))

    def new_state(self) -> KeyValueCache:
        return KeyValueCache(self.core.masked.window)

    def prepare(self, context: Context) -> AttentionInputs:
        if context.continues and context.state is None:
            raise RuntimeError("tokens were given positions, but the key/value cache is empty")
        if self.training and self.dropout_seed is not None:
            # Fused attention kernels draw their masks from the device's generator.
            seed, rank = fold(self.dropout_seed, context.first_sample), context.context_axis.rank
            backend_of(context.tokens.device.type).seed(fold(seed, rank) if rank else seed)
        angles = self.rotary.angles(context)
        if context.prefix_tree is not None:
            return AttentionInputs(angles, tree=context.shared(_tree_on_device))
        ulysses, masks = context.shared(_ulysses_and_masks, self.ulysses_group)
        core = self.core if ulysses is None else self.ulysses_core
        shared = context.shared_prefixes[:2] if context.shared_prefixes else None
        cached = context.state.positions(context) if context.continues else None
        return AttentionInputs(angles, ulysses, core.prepare(masks), shared, cached)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """Attend over [batch, length, heads, width] tensors."""
        _, ulysses, metadata, shared, cached, tree = context.prepared
        if tree is not None:
            return self._attend_in_tree(query[0], key[0], value[0], tree, context)[None]
        core, table, sinks = self.core, context.bias_table, self.sinks
        if ulysses is not None:
            core, table = self.ulysses_core, None if table is None else table[:, self.ulysses_heads]
            sinks = None if sinks is None else sinks[self.ulysses_heads]
            query, key, value = ulysses.to_heads(query, key, value)
        if shared is not None:
            query, key, value = (x.index_select(1, shared[0]) for x in (query, key, value))
        mixed = core(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            metadata=metadata,
            positions=cached,
            bias_table=table,
            sinks=sinks,
        ).transpose(1, 2)
        if shared is not None:
            mixed = mixed.index_select(1, shared[1])
        return mixed if ulysses is None else ulysses.to_tokens(mixed)

    def _attend_in_tree(
        self, query: Tensor, key: Tensor, value: Tensor, tree: _Tree, context: Context
    ) -> Tensor:
        """Attend over [tokens, heads, width] tensors, by gathering each group's sequences."""
        (groups, outputs), mixed = tree, []
        for queries, keys, positions in groups:
            inputs = (x.transpose(1, 2) for x in (query[queries], key[keys], value[keys]))
            own = self.core(
                *inputs, positions=positions, bias_table=context.bias_table, sinks=self.sinks
            )
            mixed.append(own.transpose(1, 2).flatten(0, 1))
        return torch.cat(mixed)[outputs]


def _tree_on_device(context: Context) -> _Tree:
    assert context.prefix_tree is not None
    groups, outputs = context.prefix_tree
    send = partial(to_device, device=context.tokens.device)
    sent = [
        (send(queries), send(keys), None if at is None else Positions(send(at), keys.shape[1]))
        for queries, keys, at in groups
    ]
    return sent, send(outputs)


def _ulysses_and_masks(context: Context, group: Axis) -> tuple[Ulysses | None, MaskMetadataCache]:
    axis, length, device = context.context_axis, context.row_length, context.tokens.device
    ulysses = Ulysses(axis, group, length, device) if axis.size > 1 else None
    places = ulysses.query_places if ulysses else None
    if shared := context.shared_prefixes:  # never under context parallelism
        return None, MaskMetadataCache(Queries(len(shared.expand), device, None, shared.documents))
    if context.documents is None:
        return ulysses, masks_without_documents(length, device, places)
    return ulysses, MaskMetadataCache(Queries(length, device, places, context.documents))
