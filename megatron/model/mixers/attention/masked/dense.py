"""Attention of some queries over some keys, with every score computed."""

import contextlib

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from megatron.model.mixers.attention.materialised import attend

_CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN: it builds a plan for each new shape, and here shapes change from call to call."""


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    allowed: Tensor,
    bias: Tensor | None,
    dropout: float,
    fused_softmax: bool = False,
) -> Tensor:
    """`allowed` and `bias` broadcast to the scores' [batch, heads, queries, keys]."""
    shape, dtype, mask = query.shape, query.dtype, allowed
    if bias is not None:
        # CUDA's kernels want the bias in the inputs' dtype, and 16 bits are too few for it.
        wide = torch.promote_types(dtype, torch.float32)
        query, key, value = query.to(wide), key.to(wide), value.to(wide)
        mask = torch.where(allowed, bias.to(wide), -torch.inf)
    if key.shape[1] < shape[1]:
        # A group's heads become more queries of one head, so its keys and values are read once.
        query, mask = (
            x.expand(-1, *shape[1:3], -1).unflatten(1, (key.shape[1], -1)).flatten(2, 3)
            for x in (query, mask)
        )
    kernels = sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else contextlib.nullcontext()
    on_xla = query.device.type == "xla"
    with kernels, torch.autocast("xla", enabled=False) if on_xla else contextlib.nullcontext():
        mixed = attend(query, key, value, mask, dropout, False, fused_softmax)
    return mixed.reshape(shape).to(dtype)
