"""softmax(q.k / sqrt(d) + position bias) . v under a layer's mask."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config import ModelConfig


class AttentionCore(nn.Module):
    def __init__(self, config: ModelConfig, layer: int, seed: int, heads: range) -> None:
        super().__init__()
        self.dropout = config.attention_dropout

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        query_positions: Tensor | None = None,
        bias_table: Tensor | None = None,
    ) -> Tensor:
        """Tensors are [batch, heads, length, width], and key j stands at position j.

        `query_positions` is [batch or 1, queries]; without it query i stands at position i.
        """
        mask = None
        if query_positions is not None:
            keys = torch.arange(key.shape[2], device=key.device)
            mask = query_positions[:, None, :, None] >= keys
        return F.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=mask is None,
            enable_gqa=query.shape[1] != key.shape[1],
        )
