"""LoRA adapters for a parallel linear layer.

Of the two factors, one is split as the layer's matrix is, and every tensor rank holds the other.
So they need no collective within a pass: the other's gradient is all-reduced once a step.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron.mpu.mesh import Axis
from megatron.mpu.parameters import ShardedModule
from megatron.mpu.sharding import ParamSpec


class Adapter(ShardedModule):
    """One adapter: `b @ a`, added to global `rows` of `matrix` that no piece may straddle."""

    a: Tensor
    b: Tensor

    def __init__(self, matrix: ParamSpec, rows: range, rank: int, axis: Axis) -> None:
        super().__init__()
        a_shape, b_shape = (rank, matrix.shape[1]), (len(rows), rank)
        rows_above = 0
        if matrix.dim == 0:
            pieces = tuple(
                replace(piece, indices=_shifted(piece.indices, -rows.start))
                for piece in matrix.pieces
                if piece.indices.start in rows
            )
            a = ParamSpec.replicated(a_shape, "fan_in_uniform", axis, partial=True)
            b = ParamSpec(b_shape, "zeros", pieces)
            rows_above = sum(len(p.indices) for p in matrix.pieces if p.indices.start < rows.start)
        else:
            a = ParamSpec(a_shape, "fan_in_uniform", matrix.pieces, dim=1)
            b = ParamSpec.replicated(b_shape, "zeros", axis, partial=True)
        self.declare("a", replace(a, role="adapter"))
        self.declare("b", replace(b, role="adapter"))
        self.margins = (rows_above, matrix.local_shape[0] - rows_above - b.local_shape[0])
        """This rank's rows of the matrix above and below those of `b`."""

    def b_for_all_rows(self) -> Tensor:
        return F.pad(self.b, (0, 0, *self.margins)) if any(self.margins) else self.b


class Adapters(nn.Module):
    """A layer's adapters, by name. However many there are, they take two matmuls."""

    def __init__(self, adapters: Mapping[str, Adapter], scale: float) -> None:
        super().__init__()
        self.scale = scale
        self._in_order = list(adapters.values())
        for name, adapter in adapters.items():
            self.add_module(name, adapter)

    def forward(self, x: Tensor, output: Tensor | None) -> Tensor:
        """The adapters' result for `x`, added to `output` if there is one."""
        a = _joined([adapter.a for adapter in self._in_order], dim=0)
        b = _joined([adapter.b_for_all_rows() for adapter in self._in_order], dim=1)
        low_rank = F.linear(x, a) * self.scale
        return F.linear(low_rank, b) if output is None else torch.addmm(output, low_rank, b.T)


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


def _shifted(indices: range, distance: int) -> range:
    return range(indices.start + distance, indices.stop + distance)
