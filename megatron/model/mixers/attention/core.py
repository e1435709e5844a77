"""Core attention: softmax(scale x q.k + position bias) . v under a layer's mask."""

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.errors import UserError
from megatron.model.mixers.attention.masked import (
    MaskedAttention,
    MaskMetadata,
    MaskMetadataCache,
    masks_without_documents,
)
from megatron.model.mixers.attention.score_mod import (
    ScoreMod,
    alibi_slopes,
    rpe_bucket,
    rpe_by_distance,
)
from megatron.model.mixers.attention.sdpa import causal_attention
from megatron.model.mixers.attention.sparse_layout import SparsePattern


class AttentionCore(nn.Module):
    """Core attention for the global query `heads`. Sparse patterns are defined at `seq_length`."""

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
        self.scale: float | None = None
        """The factor on q.k. By default 1 / sqrt(head width)."""
        self.fused_softmax = False
        self.masked = MaskedAttention(pattern, window, self.dropout)
        self.slopes: Tensor | None = None
        self.bucket_of_distance: Tensor | None = None
        self.device: torch.device | None = None

    def prepare(self, masks: MaskMetadataCache) -> MaskMetadata:
        """Return the `metadata` for `forward`. Call it outside any compiled graph."""
        if masks.queries.device != self.device:
            self._place_bias_constants(masks.queries.device)
        return self.masked.prepare(masks)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        metadata: MaskMetadata | None = None,
        query_positions: Tensor | None = None,
        bias_table: Tensor | None = None,
    ) -> Tensor:
        """Attend over [batch, heads, length, width] tensors, in which key j is at position j.

        Queries are at the [batch or 1, queries] `query_positions` of cached decoding, or where
        `metadata` says. With neither, query i is at position i.
        """
        is_causal = query_positions is None and (metadata is None or metadata.queries.are_plain)
        if self.plain and is_causal:
            dropout, mod = self.dropout if self.training else 0.0, ScoreMod(self.scale)
            return causal_attention(query, key, value, dropout, self.fused_softmax, mod)
        if metadata is None:
            metadata = self.prepare(masks_without_documents(query.shape[2], query.device))
        table = None
        if self.bucket_of_distance is not None:
            if bias_table is None:
                raise ValueError("pos_emb: rpe needs bias_table")
            table = rpe_by_distance(bias_table, self.bucket_of_distance, query.shape[3])
        mod = ScoreMod(self.scale, self.slopes, table)
        return self.masked(
            query, key, value, mod=mod, metadata=metadata, query_positions=query_positions
        )

    @torch.inference_mode(False)
    def _place_bias_constants(self, device: torch.device) -> None:
        """Create the bias tables. As buffers, they would be lost to `to_empty` or a cast."""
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


def window_of(config: ModelConfig) -> int | None:
    """The sliding window, or None where it hides nothing and the faster plain kernel will do."""
    window = config.sliding_window_width
    return window if window and window + 1 < config.max_position_embeddings else None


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
