"""What the compiler cannot fuse: Triton kernels, each beside its PyTorch reference."""

from megatron.fused_kernels.linear_cross_entropy import linear_cross_entropy

__all__ = ["linear_cross_entropy"]
