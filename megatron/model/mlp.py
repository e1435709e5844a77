"""The feed-forward branch of a block."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.config import ModelConfig
from megatron.mpu import ColumnParallelLinear, Piece, RowParallelLinear, TensorParallel

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "softsign": F.softsign,
    "silu": F.silu,
    "mish": F.mish,
    "sigmoid": torch.sigmoid,
    "identity": lambda x: x,
}


class Mlp(nn.Module):
    """When gated, the global rows of `linear1` are all the values and then all the gates."""

    def __init__(self, config: ModelConfig, parallel: TensorParallel) -> None:
        super().__init__()
        self.gated = config.gated
        self.activation = ACTIVATIONS[config.activation_function]
        width, hidden, bias = config.ffn_width, config.hidden_size, config.use_bias_in_mlp
        own = parallel.axis.share(width)
        starts = [0, width] if self.gated else [0]
        pieces = [Piece(range(start + own.start, start + own.stop)) for start in starts]
        self.linear1 = ColumnParallelLinear(hidden, width * len(starts), parallel, bias, pieces)
        self.linear2 = RowParallelLinear(width, hidden, parallel, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.features(x))

    def features(self, x: Tensor) -> Tensor:
        """This rank's inputs to `linear2`."""
        if not self.gated:
            return self.activation(self.linear1(x))
        value, gate = self.linear1(x).chunk(2, dim=-1)
        return value * self.activation(gate)
