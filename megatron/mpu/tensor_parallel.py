"""The collectives, with their gradients, at the edges of a tensor-parallel region.

Activations are [tokens, channels]. Between regions every rank holds all the tokens or, under
sequence parallelism, its own range of them, so no collective needs a transpose.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megatron.backends import xla_backend
from megatron.mpu.mesh import ALONE, Axis


@dataclass(frozen=True)
class TensorParallel:
    """The tensor ranks, and whether they use sequence parallelism."""

    axis: Axis = ALONE
    sequence: bool = False
    fp32_allreduce: bool = False

    def enter(self, x: Tensor) -> Tensor:
        """Enter a region: every rank gets all tokens, and their gradient is reduced."""
        return x if self.axis.size == 1 else _Enter.apply(x, self)

    def leave(self, partial: Tensor) -> Tensor:
        """Leave a region: all-reduce, or reduce-scatter, the ranks' partial results."""
        return partial if self.axis.size == 1 else _Leave.apply(partial, self)

    def own_tokens(self, x: Tensor) -> Tensor:
        """The rows of a per-token tensor that this rank holds between regions."""
        if not self.sequence:
            return x
        if x.device.type == "xla":  # with the rank as a tensor, all ranks trace the same graph
            rank = xla_backend().operand(self.axis.rank, x.device)
            return x.unflatten(0, (self.axis.size, -1)).index_select(0, rank)[0]
        return x.chunk(self.axis.size)[self.axis.rank]

    def gather_tokens(self, x: Tensor) -> Tensor:
        return self.axis.all_gather(x) if self.sequence else x

    def reduce(self, x: Tensor) -> Tensor:
        dtype = torch.float32 if self.fp32_allreduce else x.dtype
        if self.sequence:
            return self.axis.reduce_scatter(x.to(dtype)).to(x.dtype)
        reduced = x.to(dtype, copy=True, memory_format=torch.contiguous_format)
        return self.axis.sum_(reduced).to(x.dtype)


def unaliased(output: Tensor) -> Tensor:
    """A copy of `output` while compiling, which the compiler removes again.

    PyTorch 2.11 compiles a zero gradient for an output that was written in place.
    """
    return output.clone() if torch.compiler.is_compiling() else output


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parallel: TensorParallel) -> Tensor:
        ctx.parallel = parallel
        return unaliased(parallel.gather_tokens(x))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.parallel.reduce(gradient), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor, parallel: TensorParallel) -> Tensor:
        ctx.parallel = parallel
        return unaliased(parallel.reduce(partial))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.parallel.gather_tokens(gradient), None
