"""Casts to FP8. Each is scaled by the largest value that it covers, so no history is kept."""

from typing import NamedTuple

import torch
from torch import Tensor

from megatron.mpu.matmul import Operand
from megatron.mpu.mesh import ALONE, Axis

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
"""The dtype of gradients, which need range more than precision."""
_MULTIPLE = 16


def fits_fp8(*lengths: int) -> bool:
    return all(length % _MULTIPLE == 0 for length in lengths)


def cast(x: Tensor, dtype: torch.dtype, split_over: Axis = ALONE) -> Operand:
    """Cast with one scale, which the ranks that hold the tensor's other rows share."""
    # Rows first: the compiler can fuse that reduction into the kernel that computes `x`.
    largest = x.abs().amax(-1).amax().float()
    return Operand(*_scaled(x, split_over.max_(largest), dtype))


def cast_rows(x: Tensor) -> Operand:
    """Cast to E4M3 with a scale for each row, as the grouped FP8 matmul needs."""
    values, scales = _scaled(x, x.abs().amax(-1, keepdim=True).float(), E4M3)
    return Operand(values, scales.squeeze(-1))


class Fp8Weight(NamedTuple):
    """An [outputs, inputs] matrix in E4M3, or a stack of them with a scale for each.

    An FP8 matmul reads its second operand by columns, so each pass needs its own layout.
    """

    values: Tensor
    transposed: Tensor
    scale: Tensor

    @classmethod
    def of(cls, weight: Tensor) -> "Fp8Weight":
        weight = weight.detach()
        values, scale = _scaled(weight, weight.abs().amax((-2, -1), keepdim=True).float(), E4M3)
        return cls(values.contiguous(), values.mT.contiguous(), scale.squeeze((-2, -1)))

    @classmethod
    def empty_like(cls, weight: Tensor) -> "Fp8Weight":
        return cls(
            weight.new_empty(weight.shape, dtype=E4M3),
            weight.new_empty(weight.mT.shape, dtype=E4M3),
            weight.new_empty(weight.shape[:-2], dtype=torch.float32),
        )


def _scaled(x: Tensor, largest: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    limit = torch.finfo(dtype).max
    scale = largest.clamp(min=1e-30) / limit
    return (x.float() / scale).clamp(-limit, limit).to(dtype), scale
