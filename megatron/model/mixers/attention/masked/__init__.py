"""Causal attention inside documents, or under a sparse pattern, a window or a position bias."""

from megatron.model.mixers.attention.masked.mask import Queries
from megatron.model.mixers.attention.masked.module import MaskedAttention, MaskMetadataCache

__all__ = ["MaskMetadataCache", "MaskedAttention", "Queries"]
