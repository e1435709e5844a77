"""Triton kernels and their PyTorch references. Only `*_triton` modules need Triton."""

from megatron.fused_kernels.block_ops import (
    FUSED_ACTIVATIONS,
    activate,
    add_and_norm,
    rotate,
    scaled_softmax,
)
from megatron.fused_kernels.linear_cross_entropy import linear_cross_entropy
from megatron.fused_kernels.tuner import runs_triton

__all__ = [
    "FUSED_ACTIVATIONS",
    "activate",
    "add_and_norm",
    "linear_cross_entropy",
    "rotate",
    "runs_triton",
    "scaled_softmax",
]
