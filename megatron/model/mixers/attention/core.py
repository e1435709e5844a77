"""Core attention: softmax(scale x q.k + position bias) . v under a layer's mask."""

import torch
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.config.model.attention import AttentionSettings
from megatron.errors import UserError
from megatron.model.mixers.attention.largest_logits import LogitRecord
from megatron.model.mixers.attention.masked import (
    MaskedAttention,
    MaskMetadata,
    MaskMetadataCache,
    Positions,
    masks_without_documents,
)
from megatron.model.mixers.attention.score_mod import (
    ScoreMod,
    alibi_slopes,
    rpe_bucket,
    rpe_by_distance,
)
from megatron.model.mixers.attention.sdpa import at_one_width, causal_attention
from megatron.model.mixers.attention.sparse_layout import SparsePattern


class AttentionCore(nn.Module):
    """Core attention for the global query `heads`. Sparse patterns are defined at `seq_length`.

    `settings` are the layer's own, and by default those of the flat keys.
    """

    def __init__(
        self,
        config: ModelConfig,
        layer: int,
        seed: int,
        heads: range,
        *,
        seq_length: int | None = None,
        settings: AttentionSettings | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.heads = heads
        settings = settings or config.flat_attention
        self.width = settings.width
        pattern = _pattern(config, layer, seed, heads, seq_length)
        window, biased = window_of(config, settings), config.pos_emb in ("alibi", "rpe")
        self.plain = pattern is None and window is None and not biased
        self.dropout, self.softcap = config.attention_dropout, config.attention_softcap
        self.has_two_widths = settings.width != settings.value_width
        self.scale = _scale(config, settings)
        """The factor on q.k. By default 1 / sqrt(head width)."""
        self.fused_softmax = False
        self.pads_values = False
        """Pad keys and values to one width for the plain call, as FlashAttention needs."""
        self.masked = MaskedAttention(pattern, window, self.dropout)
        self.record: LogitRecord | None = None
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
        positions: Positions | None = None,
        bias_table: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend over [batch, heads, length, width] tensors.

        Queries and keys are at the `positions` of cached decoding, or where `metadata` says. With
        neither, query i and key i are at position i.
        """
        is_causal = positions is None and (metadata is None or metadata.queries.are_plain)
        if metadata is not None:
            key = self._recorded(query, key, metadata)
        if sinks is not None:
            sinks = sinks.to(torch.promote_types(sinks.dtype, torch.float32))
        mod = ScoreMod(self.scale, softcap=self.softcap, sinks=sinks)
        has_kernel = not (mod.changes_softmax or (self.has_two_widths and query.is_cpu))
        if self.plain and is_causal and has_kernel:
            options = (self.dropout if self.training else 0.0, self.fused_softmax, mod)
            if self.pads_values or query.device.type == "xla":
                return at_one_width(causal_attention, query, key, value, *options)
            return causal_attention(query, key, value, *options)
        if metadata is None:
            length = query.shape[2] if positions is None else 1  # those need no tiles listed
            metadata = self.prepare(masks_without_documents(length, query.device))
        table = None
        if self.bucket_of_distance is not None:
            if bias_table is None:
                raise ValueError("pos_emb: rpe needs bias_table")
            table = rpe_by_distance(bias_table, self.bucket_of_distance, self.width)
        mod = ScoreMod(self.scale, self.slopes, table, self.softcap, sinks)
        return self.masked(query, key, value, mod=mod, metadata=metadata, positions=positions)

    def record_logits(self, device: torch.device) -> Tensor:
        """Return a tensor that keeps each head's largest logit from now on. Its owner resets it."""
        self.record, self.masked.finds_largest = LogitRecord(len(self.heads), device), True
        return self.record.largest

    def _recorded(self, query: Tensor, key: Tensor, metadata: MaskMetadata) -> Tensor:
        """Return `key`, whose backward pass records the logits before any cap or bias."""
        is_training = self.training and torch.is_grad_enabled()
        if self.record is None or not (is_training and self.masked.finds_largest):
            return key
        largest = self.masked.largest_logits(query.detach(), key.detach(), metadata)
        return self.record.attach(key, largest * (self.scale or self.width**-0.5))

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


def _scale(config: ModelConfig, settings: AttentionSettings) -> float | None:
    """The factor on q.k, or None where the kernels' own is right even after padding."""
    scale = settings.factor * config.mup_attention_factor(settings.width)
    is_usual = scale == settings.width**-0.5 and settings.width == settings.value_width
    return None if is_usual else scale


def window_of(config: ModelConfig, settings: AttentionSettings) -> int | None:
    """The sliding window, or None where it hides nothing and the faster plain kernel will do."""
    window = settings.window
    return window if window and window + 1 < config.max_position_embeddings else None


def _pattern(
    config: ModelConfig, layer: int, seed: int, heads: range, seq_length: int | None
) -> SparsePattern | None:
    layer = min(layer, config.num_layers - 1)  # Multi-token prediction repeats the last block.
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
