"""Causal attention under a sparse pattern, a sliding window or a position bias."""

from megatron.model.masked_attention.module import MaskedAttention

__all__ = ["MaskedAttention"]
