"""Linear and embedding layers whose weights are split over the tensor ranks."""

from collections.abc import Sequence
from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from megatron.mpu.mesh import ALONE, Axis
from megatron.mpu.sharding import Piece, ShardedModule, Sharding
from megatron.mpu.tensor_parallel import TensorParallel


class ColumnParallelLinear(ShardedModule):
    """Computes this rank's output features, for all tokens.

    A matrix that fuses several projections names its rank's rows of each in `pieces`.
    """

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self,
        input_size: int,
        output_size: int,
        parallel: TensorParallel,
        bias: bool = True,
        pieces: Sequence[Piece] = (),
    ) -> None:
        super().__init__()
        self.parallel = parallel
        rows = tuple(pieces) or (Piece(parallel.axis.share(output_size)),)
        self.declare("weight", Sharding((output_size, input_size), "input", rows))
        self.declare("bias", Sharding((output_size,), "zeros", rows) if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(self.parallel.enter(x), self.weight, self.bias)


class RowParallelLinear(ShardedModule):
    """Takes this rank's input features, and sums the ranks' products."""

    weight: Tensor
    bias: Tensor | None

    def __init__(
        self, input_size: int, output_size: int, parallel: TensorParallel, bias: bool = True
    ) -> None:
        super().__init__()
        self.parallel = parallel
        axis = parallel.axis
        self.declare("weight", Sharding.split((output_size, input_size), "output", axis, dim=1))
        whole_bias = Sharding.replicated((output_size,), "zeros", axis, partial=parallel.sequence)
        self.declare("bias", whole_bias if bias else None)

    def forward(self, x: Tensor) -> Tensor:
        if self.parallel.axis.size == 1:
            return F.linear(x, self.weight, self.bias)
        return self.add_bias(self.parallel.leave(self.partial_product(x)))

    def partial_product(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)

    def add_bias(self, summed: Tensor) -> Tensor:
        return summed if self.bias is None else summed + self.bias


class VocabParallelEmbedding(ShardedModule):
    """Holds a run of the vocabulary's rows. Runs may differ in length, so no row is padding."""

    weight: Tensor

    def __init__(
        self, vocab_size: int, width: int, parallel: TensorParallel, stages: Axis = ALONE
    ) -> None:
        super().__init__()
        self.parallel = parallel
        self.ids = parallel.axis.share(vocab_size)
        sharding = Sharding.split((vocab_size, width), "input", parallel.axis)
        self.declare("weight", replace(sharding, stages=stages))

    def forward(self, tokens: Tensor) -> Tensor:
        if self.parallel.axis.size == 1:
            return F.embedding(tokens, self.weight)
        elsewhere = (tokens < self.ids.start) | (tokens >= self.ids.stop)
        rows = F.embedding((tokens - self.ids.start).masked_fill(elsewhere, 0), self.weight)
        return self.parallel.leave(rows.masked_fill(elsewhere.unsqueeze(-1), 0))
