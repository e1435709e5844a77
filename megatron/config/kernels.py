"""Settings that choose among kernels for the same maths."""

from typing import Literal, get_args

from megatron.config.section import Section

BlockKernel = Literal["norm", "rotary", "activation"]


class KernelConfig(Section):
    """Kernels"""

    fused_kernels: list[BlockKernel] | None = None
    """The Triton kernels that layers use on a GPU. By default those that time faster."""
    scaled_upper_triang_masked_softmax_fusion: bool = False
    """Use the Triton softmax where no fused attention kernel takes the shape."""
    scaled_masked_softmax_fusion: bool = False
    """The same. Under either key, the mask decides between the causal and the general kernel."""

    def block_kernels(self, eager_training: bool) -> tuple[BlockKernel, ...]:
        """Where nothing is timed. The compiler fuses these, and decoding waits for launches."""
        if self.fused_kernels is not None:
            return tuple(self.fused_kernels)
        return get_args(BlockKernel) if eager_training else ()
