"""Attention of some queries over some keys, with every score computed."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dense_attention(
    query: Tensor, key: Tensor, value: Tensor, allowed: Tensor, bias: Tensor | None, dropout: float
) -> Tensor:
    """`allowed` and `bias` broadcast to the scores' [batch, heads, queries, keys]."""
    dtype, mask = query.dtype, allowed
    if bias is not None:
        # CUDA's kernels want the bias in the inputs' dtype, and 16 bits are too few for it.
        wide = torch.promote_types(dtype, torch.float32)
        query, key, value = query.to(wide), key.to(wide), value.to(wide)
        mask = torch.where(allowed, bias.to(wide), -torch.inf)
    with torch.autocast(query.device.type, enabled=False):
        mixed = F.scaled_dot_product_attention(
            query, key, value, mask, dropout, enable_gqa=query.shape[1] != key.shape[1]
        )
    return mixed.to(dtype)
