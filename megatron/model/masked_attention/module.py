"""Holds a layer's mask, and picks the kernel for each call."""

import torch
from torch import Tensor, nn

from megatron.model.masked_attention import flex, gathered
from megatron.model.masked_attention.dense import dense_attention
from megatron.model.masked_attention.mask import Mask, shared_mask
from megatron.model.position_bias import PositionBias
from megatron.model.sparse_layout import SparsePattern

_NO_BIAS = PositionBias()


class MaskedAttention(nn.Module):
    mask: Mask
    ticket: Tensor

    def __init__(
        self, pattern: SparsePattern | None, window: int | None = None, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.pattern = pattern
        self.window = window
        self.dropout = dropout
        self.device: torch.device | None = None
        self.flex_tiles: flex.Tiles | None = None

    def prepare(self, length: int, device: torch.device) -> None:
        """Build what `forward` reads. Compiled callers call this first, outside their graph."""
        pattern = self.pattern
        if pattern and length > pattern.max_length:
            raise ValueError(f"{length} tokens exceed the sparse layout's {pattern.max_length}")
        if device != self.device:
            layout, block = (pattern.layout(), pattern.config.block) if pattern else (None, 1)
            self.mask = shared_mask(layout, block, self.window, device)
            self.ticket = gathered.ticket_for(self.mask)
            self.device = device
        globals_first = pattern is not None and pattern.kind == "sparse_fixed"
        self.flex_tiles = (
            self.mask.plan(flex.list_tiles, length, globals_first) if flex.runs_on(device) else None
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        *,
        attn_mask: Tensor | None = None,
        bias: PositionBias = _NO_BIAS,
        query_positions: Tensor | None = None,
    ) -> Tensor:
        """Tensors are [batch, heads, length, width], and key j stands at position j.

        `rpe` and `attn_mask` are GPT-NeoX's: whole matrices that are added to the scores.
        """
        if not torch.compiler.is_compiling():
            self.prepare(query.shape[2], query.device)
        dropout = self.dropout if self.training else 0.0
        if query_positions is None and rpe is None and attn_mask is None:
            if self.flex_tiles is not None and flex.serves(query, bias, dropout):
                return flex.attend(query, key, value, self.mask, self.flex_tiles, bias)
            return gathered.attend(query, key, value, self.ticket, bias, dropout)

        device = query.device
        if query_positions is None:
            query_positions = torch.arange(query.shape[2], device=device)[None]
        heads = torch.arange(self.mask.heads, device=device)[:, None, None]
        rows, columns = query_positions[:, None, :, None], torch.arange(key.shape[2], device=device)
        terms = [term for term in (bias.at(rows - columns), rpe, attn_mask) if term is not None]
        added = sum(terms[1:], terms[0]) if terms else None
        allowed = self.mask.allows(heads, rows, columns)
        return dense_attention(query, key, value, allowed, added, dropout)
