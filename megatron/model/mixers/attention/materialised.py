"""Attention through the Triton softmax, for shapes that no fused attention kernel takes."""

import functools
import operator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from megatron.fused_kernels import scaled_softmax


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    fused_softmax: bool,
) -> Tensor:
    """`F.scaled_dot_product_attention`. With `fused_softmax`, ours replaces its slow fallback."""
    # `index` turns the compiler's symbolic sizes into numbers.
    heads, kv_heads, width = map(operator.index, (query.shape[1], key.shape[1], query.shape[3]))
    grouped, masked = heads != kv_heads, mask is not None
    if fused_softmax and _falls_back(query.device, query.dtype, width, grouped, masked):
        return _through_scores(query, key, value, mask, dropout, causal)
    return F.scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, enable_gqa=grouped
    )


@torch.compiler.assume_constant_result
def _falls_back(
    device: torch.device, dtype: torch.dtype, width: int, grouped: bool, masked: bool
) -> bool:
    """The compiler cannot trace PyTorch's own test, so that is put to stand-ins."""
    return not _has_fused_kernel(device, dtype, width, grouped, masked)


@functools.cache
def _has_fused_kernel(
    device: torch.device, dtype: torch.dtype, width: int, grouped: bool, masked: bool
) -> bool:
    query = torch.empty((1, 1 + grouped, 16, width), dtype=dtype, device=device)
    key, mask = query[:, :1], query.new_empty((16, 16)) if masked else None
    call = cuda.SDPAParams(query, key, key, mask, 0.0, not masked, grouped)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)


def _through_scores(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float, causal: bool
) -> Tensor:
    """In fp32, like that fallback: fp16 scores overflow, and bf16 ones are too coarse."""
    batch, heads, queries, width = query.shape
    # The queries of a group stand in one matrix, so its keys and values are not repeated.
    by_group = (batch, key.shape[1], heads // key.shape[1] * queries, -1)
    scores = (query.float().reshape(by_group) @ key.float().mT).view(batch, heads, queries, -1)
    if mask is not None and mask.dtype != torch.bool:
        scores, mask = scores.add(mask, alpha=width**0.5), None
    probabilities = F.dropout(scaled_softmax(scores, width**-0.5, mask, causal, True), dropout)
    mixed = probabilities.view(by_group) @ value.float()
    return mixed.view(batch, heads, queries, -1).to(query.dtype)
