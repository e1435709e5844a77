"""The `latent_attention` mixer: multi-head latent attention (MLA)."""

import torch
from torch import Tensor, nn

from megatron.config.model.attention import LatentAttentionSpec
from megatron.model.branch import LayerArgs
from megatron.model.context import Context
from megatron.model.mixers.attention.base import SoftmaxAttention
from megatron.model.norms import Norm
from megatron.mpu import ColumnParallelLinear, Piece, RowParallelLinear


class LatentAttention(SoftmaxAttention):
    """Attention whose keys and values are projected up from a latent, which is all that is cached.

    A query head is its unrotated channels and then its rotated ones. A head of `key_value_up` is
    its unrotated key and then its value. `key_value_down` gives the latent and then the rotated
    key that all heads share. Every tensor rank holds both down-projections.
    """

    def __init__(self, args: LayerArgs, spec: LatentAttentionSpec) -> None:
        config, parallel = args.config, args.parallel
        super().__init__(args, spec.settings(config))
        # Decoding gives the kernels wider queries, so they cannot infer the scale.
        self.core.scale = self.core.scale or self.settings.width**-0.5
        shapes = spec.shapes(config)
        self.rank, self.interleaves = spec.kv_lora_rank, spec.rope_interleave
        self.unrotated, self.rotated = spec.qk_nope_head_dim, spec.qk_rope_head_dim

        def down(name: str) -> ColumnParallelLinear:
            rows, columns = shapes[name]
            whole = [Piece(range(rows), parallel.axis, partial=True)]
            return ColumnParallelLinear(columns, rows, parallel, config.qkv_bias, whole)

        def latent_norm(width: int) -> Norm:
            norm = Norm(config, width, parallel.axis)
            norm.epsilon = spec.latent_norm_epsilon
            norm.sum_gradients_over_tensor_ranks()
            return norm

        def by_head(name: str) -> ColumnParallelLinear:
            return ColumnParallelLinear(*shapes[name][::-1], parallel, bias=False)

        self.has_query_latent = spec.q_lora_rank is not None
        if spec.q_lora_rank:
            self.query_down, self.query_norm = down("query_down"), latent_norm(spec.q_lora_rank)
            self.query_up = by_head("query_up")
        else:
            self.query = by_head("query")
        self.key_value_down, self.key_value_norm = down("key_value_down"), latent_norm(self.rank)
        self.key_value_up = by_head("key_value_up")
        self.dense = RowParallelLinear(
            *shapes["dense"][::-1], parallel, config.use_bias_in_attn_linear
        )

    def clipped_rows(self) -> dict[nn.Module, tuple[Tensor, Tensor]]:
        # All heads share the rotated key, so the rotated query takes the whole factor.
        half, value = (self.unrotated, 0.5), (self.settings.value_width, 0)
        return {
            self._to_queries: self.rows_by_head(half, (self.rotated, 1)),
            self.key_value_up: self.rows_by_head(half, value),
        }

    @property
    def _to_queries(self) -> ColumnParallelLinear:
        return self.query_up if self.has_query_latent else self.query

    def features(self, x: Tensor, context: Context) -> Tensor:
        query, compressed = self._project(x)
        tokens, heads, angles = context.tokens.shape, len(self.own_heads), context.prepared.angles
        query, query_tail = query.view(*tokens, heads, -1).split([self.unrotated, self.rotated], 3)
        latent, key_tail = compressed.view(*tokens, 1, -1).split([self.rank, self.rotated], 3)
        if angles is not None:
            query_tail, key_tail = self._rotate(query_tail, angles), self._rotate(key_tail, angles)
        if context.state is not None:
            [cached] = context.state.extend(context, torch.cat([latent, key_tail], 3))
        if context.continues:
            mixed = self._attend_to_latents(query, query_tail, cached, context)
        else:
            both = self.key_value_up.matmul(latent.flatten(0, 2)).view(*tokens, heads, -1)
            key, value = both.split([self.unrotated, self.settings.value_width], 3)
            query = torch.cat([query, query_tail], 3)
            key = torch.cat([key, key_tail.expand(-1, -1, heads, -1)], 3)
            # As a view, the value would keep a second copy of the keys for the backward pass.
            mixed = self.attend(query, key, value.contiguous(), context)
        return mixed.reshape(context.tokens.numel(), -1)

    def _project(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For all tokens: this rank's queries, and the normed latent beside the shared key."""
        parallel = self.parallel
        # Under sequence parallelism a rank projects its own tokens down, and gathers the latents.
        x = x if parallel.sequence else parallel.enter(x)
        down = self.key_value_down.matmul(x, self.key_value_down.bias)
        latent, key_tail = down.split([self.rank, self.rotated], 1)
        compressed = torch.cat([self.key_value_norm(latent), key_tail], 1)
        if self.has_query_latent:
            x = self.query_norm(self.query_down.matmul(x, self.query_down.bias))
        if parallel.sequence:
            x, compressed = parallel.enter(x), parallel.enter(compressed)
        return self._to_queries.matmul(x), compressed

    def _rotate(self, x: Tensor, angles: tuple[Tensor, Tensor]) -> Tensor:
        # Queries and keys both stay in the new order, which leaves their product as it is.
        if self.interleaves:
            x = x.unflatten(3, (-1, 2)).transpose(3, 4).flatten(3)
        return self.rotary(x, *angles)

    def _attend_to_latents(
        self, query: Tensor, query_tail: Tensor, cached: Tensor, context: Context
    ) -> Tensor:
        """Decode with `key_value_up` absorbed into the queries and the output, as one KV head."""
        up = self.key_value_up
        weight = up.weight
        if up.lora is not None:
            weight = up.matmul(torch.eye(self.rank, dtype=query.dtype, device=query.device)).T
        by_head = weight.unflatten(0, (len(self.own_heads), -1))
        to_key, to_value = by_head.split([self.unrotated, self.settings.value_width], 1)
        query = torch.cat([torch.einsum("bthk,hkr->bthr", query, to_key), query_tail], 3)
        # The whole entry serves as the value, since fused kernels want one width.
        mixed = self.attend(query, cached, cached, context)[..., : self.rank]
        return torch.einsum("bthr,hvr->bthv", mixed, to_value)
