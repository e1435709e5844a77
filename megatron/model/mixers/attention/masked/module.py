"""Holds a layer's mask, and picks the kernel for each call."""

from functools import partial

import torch
from torch import Tensor, nn

from megatron.backends import backend_of
from megatron.model.mixers.attention.masked import by_document, flex, gathered, varlen
from megatron.model.mixers.attention.masked.dense import dense_attention
from megatron.model.mixers.attention.masked.mask import Mask, shared_mask
from megatron.model.mixers.attention.masked.plans import (
    MaskMetadata,
    MaskMetadataCache,
    plans_without_documents,
)
from megatron.model.mixers.attention.masked.queries import Queries
from megatron.model.mixers.attention.position_bias import PositionBias
from megatron.model.mixers.attention.sparse_layout import SparsePattern

_NO_BIAS = PositionBias()


class MaskedAttention(nn.Module):
    mask: Mask

    def __init__(
        self, pattern: SparsePattern | None, window: int | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.pattern = pattern
        self.window = window
        self.dropout = dropout
        self.fused_softmax = False
        self.varlen = False
        """Use the variable-length kernel. It is set only for models without a bias or dropout."""
        self.computes_all_scores = False
        """Which ones are hidden would otherwise decide the shapes."""
        self.device: torch.device | None = None

    def prepare(self, plans: MaskMetadataCache) -> MaskMetadata:
        """The `plan` for `forward`. Compiled callers make it first, outside their graph."""
        pattern, length, device = self.pattern, plans.queries.length, plans.queries.device
        # Packed examples each start the layout anew, so their row may be longer.
        if pattern and length > pattern.max_length and plans.queries.starts is None:
            raise ValueError(f"{length} tokens exceed the sparse layout's {pattern.max_length}")
        if device != self.device:
            self.mask, self.device = shared_mask(pattern, self.window, device), device
            self.computes_all_scores = backend_of(device.type).compiles_every_shape
        plan = plans.under(self.mask, lists_tiles=not self._takes_varlen(plans.queries))
        if self.training and plan.queries.starts is None:
            # A CUDA graph goes on reading it, even after evaluation has pushed it out of the cache.
            self._training_plan = plan
        return plan

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        *,
        attn_mask: Tensor | None = None,
        bias: PositionBias = _NO_BIAS,
        plan: MaskMetadata | None = None,
        query_positions: Tensor | None = None,
    ) -> Tensor:
        """Tensors are [batch, heads, length, width], and key j stands at position j.

        `rpe` and `attn_mask` are GPT-NeoX's: whole matrices that are added to the scores.
        """
        if plan is None:
            plan = self.prepare(plans_without_documents(query.shape[2], query.device))
        dropout = self.dropout if self.training else 0.0
        is_usual = query_positions is None and rpe is None and attn_mask is None
        if is_usual and not self.computes_all_scores:
            return self._skip_hidden(query, key, value, plan, bias, dropout)

        count = partial(torch.arange, device=query.device)
        heads, columns = count(self.mask.heads)[:, None, None], count(key.shape[2])
        if query_positions is None:
            batch, queries = count(len(query)), count(query.shape[2])
            rows, columns = plan.queries.locate(
                batch[:, None, None, None], queries[None, None, :, None], columns
            )
        else:
            rows = query_positions[:, None, :, None]
        terms = [term for term in (bias.at(rows - columns), rpe, attn_mask) if term is not None]
        added = sum(terms[1:], terms[0]) if terms else None
        allowed = self.mask.allows(heads, rows, columns)
        return dense_attention(query, key, value, allowed, added, dropout, self.fused_softmax)

    def _takes_varlen(self, queries: Queries) -> bool:
        return self.varlen and self.pattern is None and queries.places is None

    def _skip_hidden(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        plan: MaskMetadata,
        bias: PositionBias,
        dropout: float,
    ) -> Tensor:
        queries = plan.queries
        if self._takes_varlen(queries) and not dropout:
            return varlen.attend(query, key, value, plan.ticket)
        if plan.flex_tiles is not None and flex.serves(query, bias, dropout):
            return flex.attend(query, key, value, self.mask, queries, plan.flex_tiles, bias)
        extras = (*bias, queries.places, self.window, self.pattern)
        only_causal = not dropout and all(extra is None for extra in extras)
        if only_causal and queries.starts is not None and query.is_cpu:
            return by_document.attend(query, key, value, queries.starts)
        return gathered.attend(query, key, value, plan.ticket, bias, dropout)
