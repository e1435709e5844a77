"""Matmuls whose operands may be FP8."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.backends import backend_of


class Operand(NamedTuple):
    """A matrix. In FP8 it stands for `values * scale`."""

    values: Tensor
    scale: Tensor | None = None

    def transposed(self) -> "Operand":
        return Operand(self.values.mT, self.scale)

    def row_major(self) -> "Operand":
        """The layout of an FP8 matmul's first operand. Other dtypes are left alone."""
        return self if self.scale is None else Operand(self.values.contiguous(), self.scale)

    def column_major(self) -> "Operand":
        """The layout of an FP8 matmul's second operand."""
        return self if self.scale is None else self.transposed().row_major().transposed()

    def unscaled(self, dtype: torch.dtype) -> Tensor:
        return self.values if self.scale is None else (self.values.float() * self.scale).to(dtype)


def matmul(
    left: Operand,
    right: Operand,
    dtype: torch.dtype,
    addend: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`left @ right + addend`."""
    if left.scale is None or right.scale is None:
        if addend is None:
            return torch.mm(left.values, right.values, out=out)
        return torch.addmm(addend, left.values, right.values, out=out)
    # Fast accumulation loses digits, so it is for the forward pass, where both operands are E4M3.
    is_forward = left.values.dtype == right.values.dtype
    operands = (left.values, right.values, left.scale, right.scale)
    if out is None:
        result = torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=is_forward)
        return result if addend is None else result + addend
    torch._scaled_mm(*operands, out_dtype=dtype, use_fast_accum=is_forward, out=out)
    return out if addend is None else out.add_(addend)


def add_matmul_(total: Tensor, left: Operand, right: Operand) -> None:
    """`total += left @ right`, where `total` may be fp32 and the operands are not."""
    total = total.data  # micro-batches that are still on their way have saved `total` too
    if left.scale is None:
        backend_of(total.device.type).add_matmul_(total, left.values, right.values)
    elif total.is_cuda and torch.version.cuda and hasattr(F, "scaled_addmm_"):  # PyTorch 2.15
        whole = F.ScalingType.TensorWise
        F.scaled_addmm_(total, left.values, right.values, left.scale, whole, right.scale, whole)
    else:
        total.add_(matmul(left, right, total.dtype))
