"""Causal attention inside documents, or under a sparse pattern, a window or a position bias."""

from megatron.model.mixers.attention.masked.module import MaskedAttention
from megatron.model.mixers.attention.masked.plans import (
    MaskMetadata,
    MaskMetadataCache,
    plans_without_documents,
)
from megatron.model.mixers.attention.masked.queries import Queries

__all__ = [
    "MaskMetadata",
    "MaskMetadataCache",
    "MaskedAttention",
    "Queries",
    "plans_without_documents",
]
