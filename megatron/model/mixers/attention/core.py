"""softmax(q.k / sqrt(d) + position bias) . v under a layer's mask."""

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UserError
from megatron.model.autotune.attention_trial import window_of
from megatron.model.mixers.attention.backend import causal_attention
from megatron.model.mixers.attention.masked import (
    MaskedAttention,
    MaskMetadata,
    MaskMetadataCache,
    plans_without_documents,
)
from megatron.model.mixers.attention.position_bias import (
    PositionBias,
    alibi_slopes,
    rpe_bucket,
    rpe_by_distance,
)
from megatron.model.mixers.attention.sparse_layout import SparsePattern


class AttentionCore(nn.Module):
    """`heads` are this rank's global query heads. Sparse patterns are defined at `seq_length`."""

    def __init__(
        self,
        config: ModelConfig,
        layer: int,
        seed: int,
        heads: range,
        *,
        seq_length: int | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.heads = heads
        pattern = _pattern(config, layer, seed, heads, seq_length)
        window, biased = window_of(config), config.pos_emb in ("alibi", "rpe")
        self.plain = pattern is None and window is None and not biased
        self.dropout = config.attention_dropout
        self.fused_softmax = False
        self.masked = MaskedAttention(pattern, window, self.dropout)
        self.slopes: Tensor | None = None
        self.bucket_of_distance: Tensor | None = None
        self.device: torch.device | None = None

    def prepare(self, plans: MaskMetadataCache) -> MaskMetadata:
        """The `plan` for `forward`. Compiled callers make it first, outside their graph."""
        if plans.queries.device != self.device:
            self._place_bias_constants(plans.queries.device)
        return self.masked.prepare(plans)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        plan: MaskMetadata | None = None,
        query_positions: Tensor | None = None,
        bias_table: Tensor | None = None,
    ) -> Tensor:
        """Tensors are [batch, heads, length, width], and key j stands at position j.

        Queries stand at the [batch or 1, queries] `query_positions` of cached decoding, or where
        `plan` says. With neither, query i stands at position i.
        """
        if self.plain and query_positions is None and (plan is None or plan.queries.are_plain):
            dropout = self.dropout if self.training else 0.0
            return causal_attention(query, key, value, dropout, self.fused_softmax)
        if plan is None:
            plan = self.prepare(plans_without_documents(query.shape[2], query.device))
        table = None
        if self.bucket_of_distance is not None:
            if bias_table is None:
                raise ValueError("pos_emb: rpe needs bias_table")
            table = rpe_by_distance(bias_table, self.bucket_of_distance, query.shape[3])
        bias = PositionBias(self.slopes, table)
        return self.masked(query, key, value, bias=bias, plan=plan, query_positions=query_positions)

    @torch.inference_mode(False)
    def _place_bias_constants(self, device: torch.device) -> None:
        """Not buffers, so that neither `to_empty` nor a cast reaches them."""
        config, self.device = self.config, device
        if config.pos_emb == "alibi":
            slopes = alibi_slopes(config.num_attention_heads)
            own = [slopes[head] for head in self.heads]
            self.slopes = torch.tensor(own, dtype=torch.float32, device=device)
        if config.pos_emb == "rpe":
            count, farthest = config.rpe_num_buckets, config.rpe_max_distance
            distances = range(min(farthest, config.max_position_embeddings) + 1)
            buckets = [rpe_bucket(distance, count, farthest) for distance in distances]
            self.bucket_of_distance = torch.tensor(buckets, device=device)


def _pattern(
    config: ModelConfig, layer: int, seed: int, heads: range, seq_length: int | None
) -> SparsePattern | None:
    kind, sparsity = config.attention_types[layer], config.sparsity_config
    if kind == "global":
        return None
    stored_heads = len(sparsity.random_blocks[layer]) if sparsity.random_blocks else 0
    if stored_heads not in (0, 1, config.num_attention_heads):
        raise UserError(
            f"sparsity_config: random_blocks has {stored_heads} heads in layer {layer}; give one "
            f"for all, or num_attention_heads ({config.num_attention_heads})"
        )
    longest = config.max_position_embeddings
    length, seed = config.sparsity_seq_length or seq_length or longest, config.sparsity_seed or seed
    return SparsePattern(kind, sparsity, length, longest, seed, layer, heads)
